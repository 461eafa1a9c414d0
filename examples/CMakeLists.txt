# custom_rule is a project of its own, built against an installed copy; the tests do that.
pkg_check_modules(openblas REQUIRED QUIET IMPORTED_TARGET openblas)

add_executable(train_lm
  train_lm/host_model.cpp train_lm/main.cpp train_lm/model.cpp train_lm/text.cpp train_lm/training.cpp)
target_link_libraries(train_lm PRIVATE
  swapline::zero3 PkgConfig::openblas CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)

if(TARGET swapline::mpi)
  target_link_libraries(train_lm PRIVATE swapline::mpi)
  target_compile_definitions(train_lm PRIVATE TRAIN_LM_WITH_MPI)
endif()

# No nvcc up to 13.3 takes GCC 16, and 12.8 does not take GCC 15.
find_program(SWAPLINE_NVCC_HOST NAMES g++-14 g++-13 g++-12 g++-15 DOC "The g++ that nvcc calls")

if(SWAPLINE_WITH_CUDA AND CUDAToolkit_NVCC_EXECUTABLE AND TARGET CUDA::cublas AND SWAPLINE_NVCC_HOST)
  # Called directly, so that only this file sees the older GCC. The driver compiles the PTX.
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/train_lm/cuda_model.cu)
  add_custom_command(OUTPUT cuda_model.o DEPENDS ${source} DEPFILE cuda_model.d
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -std=c++20 -O2 -arch=compute_80 --extended-lambda
            --expt-relaxed-constexpr -diag-suppress=554 -ccbin ${SWAPLINE_NVCC_HOST} -Xcompiler=-fPIC
            -I${PROJECT_SOURCE_DIR}/include -MD -MF cuda_model.d -c ${source} -o cuda_model.o)
  target_sources(train_lm PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/cuda_model.o)
  target_link_libraries(train_lm PRIVATE CUDA::cudart_static)
  set_target_properties(train_lm PROPERTIES BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR})
else()
  target_sources(train_lm PRIVATE train_lm/no_cuda_model.cpp)
endif()
