find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# The tests' own code is not worth the compile time of full optimisation.
add_compile_options($<$<CONFIG:Release>:-O1> -Wno-sign-compare)

add_library(swapline_test_support STATIC
  golden/specimens.cpp
  optimizer/reference.cpp
  support/faults.cpp
  support/gpu.cpp
  support/rank_threads.cpp
  support/simulated_gpu.cpp
  support/support.cpp)
target_link_libraries(swapline_test_support PUBLIC swapline_internal GTest::gmock)
if(SWAPLINE_WITH_CUDA)
  target_sources(swapline_test_support PRIVATE support/cuda_gpu.cpp)
  target_compile_definitions(swapline_test_support PUBLIC SWAPLINE_WITH_CUDA)
  target_link_libraries(swapline_test_support PUBLIC CUDA::cudart_static)
endif()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(swapline_tests main.cpp ${test_sources})
target_link_libraries(swapline_tests PRIVATE swapline_test_support swapline::zero3 rapidcheck)
set_source_files_properties(golden/golden_test.cpp PROPERTIES
  COMPILE_DEFINITIONS SWAPLINE_GOLDEN="${CMAKE_CURRENT_SOURCE_DIR}/golden")

include(GoogleTest)
set(discovery NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
# These depend on how fast the drives are, so they run alone.
set(timed "*ASlowerDrive*")
gtest_discover_tests(swapline_tests ${discovery} TEST_FILTER -${timed} PROPERTIES TIMEOUT 300)
gtest_discover_tests(swapline_tests ${discovery} TEST_FILTER ${timed} PROPERTIES RUN_SERIAL ON)

add_executable(swapline_golden golden/write.cpp)
target_link_libraries(swapline_golden PRIVATE swapline_test_support)

add_subdirectory(simulator)
add_subdirectory(fuzz EXCLUDE_FROM_ALL)
