cmake_minimum_required(VERSION 4.4)
project(custom_rule LANGUAGES CXX)

find_package(swapline REQUIRED)

add_executable(custom_rule main.cpp)
target_link_libraries(custom_rule PRIVATE swapline::swapline)
