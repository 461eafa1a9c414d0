#include "aio/device/devices.hpp"

#include <algorithm>

#include "aio/fail.hpp"

namespace swapline::aio {

DevicePipeline& Devices::pipeline(int gpu) {
  const std::lock_guard lock(mutex_);
  if (const auto found = pipelines_.find(gpu); found != pipelines_.end()) return *found->second;
  if (!runtime_) runtime_ = cuda_runtime();
  if (const int count = runtime_->count(); gpu >= count) {
    fail(ErrorCode::invalid_argument, "there is no cuda:{}; this process sees {} GPUs", gpu, count);
  }
  if (!pinned_pool_) pinned_pool_ = runtime_->pin(gpu, pool_.memory());
  auto opened = std::make_unique<DevicePipeline>(runtime_->open(gpu), workers_);
  return *pipelines_.emplace(gpu, std::move(opened)).first->second;
}

void Devices::prepare_ring(int gpu, std::size_t room,
                           const std::function<Lease(std::size_t)>& hold) {
  DevicePipeline& wanting = pipeline(gpu);
  const std::lock_guard lock(ring_mutex_);
  if (std::ranges::contains(with_rings_, &wanting)) return;
  // Rings are not shared, or one GPU's stalled stream could hold up another's transfers. Nothing is
  // set aside for a GPU that is merely visible, since most processes use only one.
  std::size_t size = std::min<std::size_t>(room / (with_rings_.size() + 1), 64_MiB);
  for (;; size /= 2) {
    size = std::max<std::size_t>(round_down(size, largest_slice), largest_slice);
    for (DevicePipeline* other : with_rings_) other->shrink_ring(size);
    if (Lease ring = hold(size)) {
      wanting.set_ring(std::move(ring));
      with_rings_.push_back(&wanting);
      return;
    }
    if (size == largest_slice) {
      fail(ErrorCode::budget_too_small, "a memory budget of {} has no {} left to stage cuda:{}",
           format_size(pool_.memory().size()), format_size(size), gpu);
    }
  }
}

DevicePipeline& Devices::ready_to_start(int gpu) {
  std::vector<DevicePipeline*> others;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [number, other] : pipelines_) {
      if (number != gpu) others.push_back(other.get());
    }
  }
  for (DevicePipeline* other : others) other->finish_enqueuing();
  return pipeline(gpu);
}

void Devices::check_memory(Place place, const void* data, std::size_t size) {
  if (size == 0) return;
  if (data == nullptr) {
    fail(ErrorCode::invalid_argument, "it has a shape but no memory (its pointer is null)");
  }
  if (place.on_host()) return;
  DeviceQueue& queue = pipeline(place.gpu).queue();
  if (!queue.owns(data)) {
    fail(ErrorCode::invalid_argument, "its memory is said to be on {}, but is not", place.name());
  }
  if (queue.is_capturing(place.stream)) {
    fail(ErrorCode::invalid_state,
         "its stream is capturing a CUDA graph, which cannot replay disk I/O; make this call "
         "outside the capture");
  }
}

Capability Devices::probe() {
  try {
    pipeline(0);
    return {"GPU", true,
            fmt::format("{} x {}; the pool is pinned for CUDA", runtime_->count(),
                        runtime_->describe(0))};
  } catch (const Error& error) {
    return {"GPU", false, error.what(),
            "only GPU memory needs this: build with a CUDA toolkit, install a driver at least as "
            "new, and give a container the GPU (docker run --gpus all)"};
  }
}

bool Devices::in_use() const {
  const std::lock_guard lock(mutex_);
  return !pipelines_.empty();
}

}  // namespace swapline::aio
