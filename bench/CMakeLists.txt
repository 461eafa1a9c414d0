find_package(benchmark REQUIRED)

add_executable(swapline_bench gpu_bench.cpp optimizer_bench.cpp store_bench.cpp)
target_link_libraries(swapline_bench PRIVATE swapline_test_support benchmark::benchmark_main)

add_executable(time_load time_load.cpp)
target_link_libraries(time_load PRIVATE swapline_internal)

pkg_check_modules(fuse3 QUIET IMPORTED_TARGET fuse3)
if(fuse3_FOUND AND SWAPLINE_PROGRAMS)
  add_executable(distant_drive distant_drive.cpp)
  target_link_libraries(distant_drive PRIVATE PkgConfig::fuse3 CLI11::CLI11 Threads::Threads)
endif()
