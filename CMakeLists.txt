cmake_minimum_required(VERSION 4.4)
project(swapline VERSION 0.5.2 LANGUAGES CXX
        DESCRIPTION "An NVMe swap engine for training state")

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Swapline needs GCC 16, but ${CMAKE_CXX_COMPILER} is "
                      "${CMAKE_CXX_COMPILER_VERSION}. Set CXX, and configure with --fresh.")
endif()

option(SWAPLINE_CUDA "Support GPU memory, if a CUDA toolkit (12.8 or later) is found" ON)
option(SWAPLINE_MPI "Build swapline::mpi for the driver, if MPI is found" ON)
option(SWAPLINE_PROGRAMS "Build the command line and the examples" ${PROJECT_IS_TOP_LEVEL})
option(SWAPLINE_TESTS "Build the tests and the microbenchmarks" ${PROJECT_IS_TOP_LEVEL})
option(SWAPLINE_PYTHON "Build the Python package into the build folder" OFF)
set(SWAPLINE_SANITIZERS "" CACHE STRING "For -fsanitize, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Half of a file's compile time goes to the standard library, so files are compiled in batches.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 12)

add_compile_options(-Wall -Wextra -Wshadow)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)  # It takes a batch for a header.
if(SWAPLINE_SANITIZERS)
  add_compile_options(-fsanitize=${SWAPLINE_SANITIZERS} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SWAPLINE_SANITIZERS})
endif()

if(SWAPLINE_CUDA)
  find_package(CUDAToolkit 12.8 QUIET)
endif()
if(SWAPLINE_CUDA AND CUDAToolkit_FOUND)
  set(SWAPLINE_WITH_CUDA ON)
else()
  set(SWAPLINE_WITH_CUDA OFF)
endif()
message(STATUS "GPU support: ${SWAPLINE_WITH_CUDA}")
if(SWAPLINE_MPI AND NOT SKBUILD)
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
  message(STATUS "MPI support: ${MPI_CXX_FOUND}")
endif()
include(cmake/dependencies.cmake)
include(GNUInstallDirs)

add_library(swapline STATIC)
add_library(swapline::swapline ALIAS swapline)
# The public headers keep to C++20, because users include them in files that nvcc compiles.
target_compile_features(swapline INTERFACE cxx_std_20)
file(GLOB public_headers CONFIGURE_DEPENDS include/swapline/*.hpp)
target_sources(swapline PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${public_headers})
target_include_directories(swapline PRIVATE ${PROJECT_SOURCE_DIR})
# Public, because a user's rule is compiled in the user's file. A fused multiply-add would make its
# bits depend on the CPU, and a square root that sets errno is not vectorised.
target_compile_options(swapline PUBLIC
  $<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off -fno-math-errno>)
# Lets the conversions' selects become vector blends. It changes no value.
target_compile_options(swapline PRIVATE -fno-trapping-math)
target_link_libraries(swapline PRIVATE
  Threads::Threads fmt::fmt PkgConfig::swapline_uring PkgConfig::swapline_xxhash aio)
# Header-only, so programs that link the installed library do not need it.
find_package(nlohmann_json 3.9 REQUIRED)
target_link_libraries(swapline PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
add_subdirectory(aio)
add_subdirectory(swapper)
add_subdirectory(zero3)
# The simulator's mutants replace these, so each needs an object file of its own.
set_source_files_properties(swapper/store/directory.cpp swapper/store/drives.cpp
  swapper/store/encoding.cpp swapper/store/history.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# For programs in this tree that reach below the public headers.
add_library(swapline_internal INTERFACE)
target_include_directories(swapline_internal INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(swapline_internal INTERFACE swapline fmt::fmt)

if(SWAPLINE_PROGRAMS)
  find_package(CLI11 REQUIRED)
  add_subdirectory(tools)
  add_subdirectory(examples)
endif()
if(SWAPLINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
if(SWAPLINE_PYTHON)
  add_subdirectory(python)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
