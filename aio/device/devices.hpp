#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "aio/device/pipeline.hpp"
#include "swapline/io.hpp"

namespace swapline::aio {

/// The GPUs that one engine has used. Nothing touches the driver before then. Thread-safe.
class Devices {
 public:
  /// A null `runtime` means CUDA.
  Devices(std::shared_ptr<DeviceRuntime> runtime, Pool& pool, Workers& workers)
      : runtime_(std::move(runtime)), pool_(pool), workers_(workers) {}

  DevicePipeline& pipeline(int gpu);

  /// Readies the pipeline for `start`. `hold` supplies its slots. The GPUs that have been readied
  /// share `room` equally, so this may wait for the others' transfers, to take some of theirs.
  void prepare_ring(int gpu, std::size_t room, const std::function<Lease(std::size_t)>& hold);

  /// The pipeline, once all work on other GPUs is enqueued. A transfer may wait for that work, so
  /// the driver must not be needed for it any more.
  DevicePipeline& ready_to_start(int gpu);

  /// Throws unless memory that is said to be on a GPU really is there.
  void check_memory(Place place, const void* data, std::size_t size);

  /// Looks for a GPU, and tries the pipeline's set-up on the first.
  Capability probe();
  bool in_use() const;

 private:
  std::shared_ptr<DeviceRuntime> runtime_;
  Pool& pool_;
  Workers& workers_;
  std::mutex ring_mutex_;
  std::vector<DevicePipeline*> with_rings_;
  mutable std::mutex mutex_;
  std::shared_ptr<void> pinned_pool_;
  std::map<int, std::unique_ptr<DevicePipeline>> pipelines_;
};

}  // namespace swapline::aio
