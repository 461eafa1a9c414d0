cmake_minimum_required(VERSION 3.22)
project(custom_rule LANGUAGES CXX)

find_package(swapline REQUIRED)

add_executable(custom_rule main.cpp)
target_link_libraries(custom_rule PRIVATE swapline::swapline)
