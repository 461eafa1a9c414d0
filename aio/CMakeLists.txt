target_sources(swapline PRIVATE
  async/completion.cpp
  async/workers.cpp
  backends/backend.cpp
  backends/libaio.cpp
  backends/threads.cpp
  backends/uring.cpp
  backlog.cpp
  burst_meter.cpp
  device/devices.cpp
  device/feeder.cpp
  device/pipeline.cpp
  device/watcher.cpp
  disk_queue.cpp
  engine.cpp
  error.cpp
  file.cpp
  file_io.cpp
  fork.cpp
  free_ranges.cpp
  memory_limit.cpp
  operations.cpp
  pool.cpp
  trace.cpp
  uncached_copy.cpp
  units.cpp)

if(SWAPLINE_WITH_CUDA)
  target_sources(swapline PRIVATE device/cuda.cpp)
  # Static, so that the same program also runs where there is no driver.
  target_link_libraries(swapline PRIVATE CUDA::cudart_static)
else()
  target_sources(swapline PRIVATE device/no_cuda.cpp)
endif()
