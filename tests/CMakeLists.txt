find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(swapline_tests
  main.cpp
  optimizer/reference.cpp
  support/faults.cpp
  support/gpu.cpp
  support/simulated_gpu.cpp
  support/support.cpp
  ${test_sources})
target_link_libraries(swapline_tests PRIVATE
  swapline_internal swapline::zero3 GTest::gmock rapidcheck)
# The tests' own code is not worth the compile time of full optimisation.
target_compile_options(swapline_tests PRIVATE -O1 -Wno-sign-compare)
if(SWAPLINE_WITH_CUDA)
  target_sources(swapline_tests PRIVATE support/cuda_gpu.cpp)
  target_compile_definitions(swapline_tests PRIVATE SWAPLINE_WITH_CUDA)
  target_link_libraries(swapline_tests PRIVATE CUDA::cudart_static)
endif()

include(GoogleTest)
gtest_discover_tests(swapline_tests NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)
