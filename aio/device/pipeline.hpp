#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "aio/alignment.hpp"
#include "aio/async/completion.hpp"
#include "aio/device/feeder.hpp"
#include "aio/pool.hpp"
#include "swapline/units.hpp"

namespace swapline::aio {

/// Part of a transfer's memory. `tag` tells the caller which part.
struct Slice {
  std::byte* memory;
  std::size_t size;
  std::size_t tag;
};

/// Slices serve both directions; one that is written to disk is only ever read.
inline std::byte* as_source(const void* data) {
  return static_cast<std::byte*>(const_cast<void*>(data));
}

inline constexpr std::size_t largest_slice = 1_MiB;

/// Reads into, or writes from, slices of host memory.
using HostStep = std::function<Task(std::vector<Slice>)>;

/// Moves data between one GPU and the disk, through a ring of pinned slots. Thread-safe.
///
/// A transfer's GPU work is enqueued ahead of its data. From then on the GPU and the host hand each
/// slot back and forth through two counters, and the workers make no driver call. That is what lets
/// a caller's stream wait for a transfer: if copies were issued as their data arrived, a cudaFree
/// or a first kernel launch, which lock the driver until that stream drains, would deadlock with
/// them.
///
/// In its n-th round a slot is filled and then emptied; each side sets its counter to n when its
/// half is done. Every wait is for work that was enqueued earlier, so there is no cycle.
class DevicePipeline {
 public:
  DevicePipeline(std::unique_ptr<DeviceQueue> queue, Workers& workers);

  /// Gives the pipeline its slots, of at least `largest_slice` bytes in all, before any `start`.
  void set_ring(Lease ring);
  /// Gives up what the ring has beyond `size`, after waiting for the transfers that are under way.
  void shrink_ring(std::size_t size);

  /// Starts to move `slices` of GPU memory, after the work now in `stream`. `step` sees them a slot
  /// at a time, as host memory. The outcome goes to `join`. Returns the point at which the GPU
  /// memory is done with, or null if the GPU has failed.
  std::shared_ptr<DeviceEvent> start(Direction direction, Stream stream,
                                     std::span<const Slice> slices, HostStep step, Join& join);

  /// Copies between the pool and the GPU at once, after the work in any stream given to `follow`.
  /// This calls the driver from a worker, so no transfer from `start` may be under way.
  Task copy(std::vector<Copy> copies);
  void follow(Stream stream);

  void finish_enqueuing() { feeder_.drain(); }
  DeviceQueue& queue() { return *queue_; }

 private:
  struct Chunk;
  struct Plan;

  void divide_ring();
  std::vector<Chunk> plan_chunks(Direction direction, std::span<const Slice> slices);
  Task serve(std::shared_ptr<Plan> plan);
  Task serve_chunk(Plan& plan, std::size_t index);
  void open_gates();

  Flag& host_flag(std::size_t slot) { return flags_[2 * slot]; }
  Flag& gpu_flag(std::size_t slot) { return flags_[2 * slot + 1]; }

  Lease ring_;  // Before the queue, whose destructor waits for the GPU to leave it.
  std::unique_ptr<DeviceQueue> queue_;
  std::span<Flag> flags_;
  Workers& workers_;
  FlagWatcher watcher_;
  Feeder feeder_;
  std::size_t slot_size_ = 0;
  std::size_t slot_count_ = 0;

  std::mutex enqueue_mutex_;
  std::vector<std::uint32_t> rounds_;  // The last one planned for each slot.
  std::size_t next_slot_ = 0;
  std::atomic<std::size_t> plans_under_way_ = 0;
  std::uint32_t copies_enqueued_ = 0;

  std::mutex gate_mutex_;
  bool gates_open_ = false;
};

}  // namespace swapline::aio
