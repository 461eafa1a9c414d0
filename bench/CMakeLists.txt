find_package(benchmark REQUIRED)

add_executable(swapline_bench optimizer_bench.cpp store_bench.cpp)
target_link_libraries(swapline_bench PRIVATE swapline_internal benchmark::benchmark_main)

add_executable(time_load time_load.cpp)
target_link_libraries(time_load PRIVATE swapline_internal)
