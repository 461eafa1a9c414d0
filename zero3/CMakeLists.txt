add_library(swapline_zero3 STATIC
  collectives.cpp
  courier.cpp
  driver.cpp
  gatherer.cpp
  memory.cpp
  plan.cpp
  rank.cpp
  reducer.cpp
  shard.cpp
  weight_files.cpp)
add_library(swapline::zero3 ALIAS swapline_zero3)
set_target_properties(swapline_zero3 PROPERTIES EXPORT_NAME zero3)
target_include_directories(swapline_zero3 PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(swapline_zero3 PUBLIC swapline PRIVATE fmt::fmt)

if(SWAPLINE_WITH_CUDA)
  find_path(SWAPLINE_NCCL_HEADERS nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
endif()
if(SWAPLINE_WITH_CUDA AND SWAPLINE_NCCL_HEADERS)
  target_sources(swapline_zero3 PRIVATE nccl.cpp)
  target_include_directories(swapline_zero3 SYSTEM PRIVATE ${SWAPLINE_NCCL_HEADERS})
  target_link_libraries(swapline_zero3 PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(swapline_zero3 PRIVATE no_nccl.cpp)
endif()

if(MPI_CXX_FOUND)
  add_library(swapline_mpi STATIC mpi.cpp)
  add_library(swapline::mpi ALIAS swapline_mpi)
  set_target_properties(swapline_mpi PROPERTIES EXPORT_NAME mpi)
  target_include_directories(swapline_mpi PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(swapline_mpi PUBLIC swapline_zero3 PRIVATE MPI::MPI_CXX fmt::fmt)
endif()
