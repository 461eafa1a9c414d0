#include "aio/device/pipeline.hpp"

#include <algorithm>
#include <cstring>

#include "aio/trace.hpp"

namespace swapline::aio {
namespace {

constexpr std::size_t most_slots = (DeviceQueue::flag_count - 1) / 2;

void append_merged(std::vector<Copy>& copies, Copy copy) {
  if (!copies.empty() && copies.back().to + copies.back().size == copy.to &&
      copies.back().from + copies.back().size == copy.from) {
    copies.back().size += copy.size;
  } else {
    copies.push_back(copy);
  }
}

}  // namespace

struct DevicePipeline::Chunk {
  std::size_t slot;
  std::uint32_t round;
  std::byte* memory;
  std::size_t used = 0;
  std::vector<Slice> staged{};
  std::vector<Copy> copies{};
};

struct DevicePipeline::Plan {
  Direction direction;
  std::vector<Chunk> chunks;
  HostStep step;
  std::atomic<bool> failed = false;
  std::exception_ptr error{};
};

DevicePipeline::DevicePipeline(std::unique_ptr<DeviceQueue> queue, Workers& workers)
    : queue_(std::move(queue)),
      flags_(queue_->flags()),
      workers_(workers),
      watcher_(*queue_, workers),
      feeder_(*queue_, watcher_),
      rounds_(most_slots) {}

void DevicePipeline::set_ring(Lease ring) {
  ring_ = std::move(ring);
  divide_ring();
}

void DevicePipeline::shrink_ring(std::size_t size) {
  if (ring_.size() <= size) return;
  const std::lock_guard lock(enqueue_mutex_);
  for (std::size_t plans = plans_under_way_; plans > 0; plans = plans_under_way_) {
    plans_under_way_.wait(plans);
  }
  const std::lock_guard gate_lock(gate_mutex_);
  if (gates_open_) return;  // Nothing tells when a failed queue has left the slots.
  ring_.shrink(size);
  divide_ring();
}

void DevicePipeline::divide_ring() {
  next_slot_ = 0;
  slot_size_ =
      std::clamp<std::size_t>(round_down(ring_.size() / 8, largest_slice), largest_slice, 4_MiB);
  slot_count_ = std::min(ring_.size() / slot_size_, most_slots);
}

std::vector<DevicePipeline::Chunk> DevicePipeline::plan_chunks(Direction direction,
                                                               std::span<const Slice> slices) {
  const std::size_t most_copies = feeder_.most_copies();
  std::vector<Chunk> chunks;
  for (const Slice& slice : slices) {
    // Whole blocks are placed where the disk can reach them without another copy.
    const std::size_t alignment = slice.size % block_bytes == 0 ? block_bytes : 1;
    if (chunks.empty() || round_up(chunks.back().used, alignment) + slice.size > slot_size_ ||
        chunks.back().copies.size() == most_copies) {
      const std::size_t slot = std::exchange(next_slot_, (next_slot_ + 1) % slot_count_);
      chunks.push_back({slot, ++rounds_[slot], ring_.data() + slot * slot_size_});
    }
    Chunk& chunk = chunks.back();
    std::byte* staged = chunk.memory + round_up(chunk.used, alignment);
    chunk.used = staged + slice.size - chunk.memory;
    chunk.staged.push_back({staged, slice.size, slice.tag});
    append_merged(chunk.copies, direction == Direction::read
                                    ? Copy{slice.memory, staged, slice.size}
                                    : Copy{staged, slice.memory, slice.size});
  }
  return chunks;
}

std::shared_ptr<DeviceEvent> DevicePipeline::start(Direction direction, Stream stream,
                                                   std::span<const Slice> slices, HostStep step,
                                                   Join& join) {
  const std::lock_guard lock(enqueue_mutex_);
  const std::shared_ptr<Plan> plan(
      new Plan{direction, plan_chunks(direction, slices), std::move(step)});
  std::deque<Feeder::Step> steps;
  const bool host_goes_first = direction == Direction::read;
  for (Chunk& chunk : plan->chunks) {
    steps.push_back({{&host_flag(chunk.slot), host_goes_first ? chunk.round : chunk.round - 1},
                     std::move(chunk.copies),
                     {&gpu_flag(chunk.slot), chunk.round}});
  }
  ++plans_under_way_;
  join.start(serve(plan));
  try {
    return feeder_.add(stream, std::move(steps));
  } catch (...) {
    watcher_.fail(std::current_exception());
    return nullptr;
  }
}

Task DevicePipeline::serve(std::shared_ptr<Plan> plan) {
  const trace::AsyncSpan span(plan->direction == Direction::read ? "copy to GPU" : "copy from GPU");
  co_await workers_.enter();
  try {
    const auto job = [this, &plan](std::size_t index) { return serve_chunk(*plan, index); };
    co_await workers_.for_each(plan->chunks.size(), slot_count_, job);
    co_await watcher_.until(gpu_flag(plan->chunks.back().slot), plan->chunks.back().round);
  } catch (...) {
    plan->error = std::current_exception();
    watcher_.fail(plan->error);
    open_gates();
  }
  if (--plans_under_way_ == 0) plans_under_way_.notify_all();
  if (plan->error) std::rethrow_exception(plan->error);
}

/// Throws only if the GPU fails. After a disk error the slots must still go round.
Task DevicePipeline::serve_chunk(Plan& plan, std::size_t index) {
  const Chunk& chunk = plan.chunks[index];
  const bool reading = plan.direction == Direction::read;
  trace::AsyncSpan stall("stall for GPU", {}, chunk.used);
  co_await watcher_.until(gpu_flag(chunk.slot), reading ? chunk.round - 1 : chunk.round);
  stall = {};
  co_await watcher_.until(host_flag(chunk.slot), chunk.round - 1);
  try {
    if (!plan.failed) co_await plan.step(chunk.staged);
  } catch (...) {
    if (!plan.failed.exchange(true)) plan.error = std::current_exception();
  }
  // The copy cannot be called off, so it must not deliver anything that looks like data.
  if (reading && plan.failed) std::memset(chunk.memory, 0xFF, chunk.used);
  const std::lock_guard lock(gate_mutex_);
  if (!gates_open_) host_flag(chunk.slot).store(chunk.round, std::memory_order_release);
}

/// Lets a failed pipeline's queue drain, so that no stream waits for it for ever.
void DevicePipeline::open_gates() {
  constexpr std::uint32_t far_ahead = 1U << 30U;
  const std::lock_guard lock(gate_mutex_);
  if (std::exchange(gates_open_, true)) return;
  for (std::size_t slot = 0; slot < slot_count_; ++slot) host_flag(slot) += far_ahead;
}

Task DevicePipeline::copy(std::vector<Copy> copies) {
  const trace::AsyncSpan span("GPU copy");
  std::vector<Copy> merged;
  for (const Copy& copy : copies) append_merged(merged, copy);
  std::uint32_t ticket = 0;
  {
    const std::lock_guard lock(enqueue_mutex_);
    watcher_.rethrow_failure();
    for (const Copy& copy : merged) queue_->copy(copy.to, copy.from, copy.size);
    ticket = ++copies_enqueued_;
    queue_->signal(flags_.back(), ticket);
  }
  co_await watcher_.until(flags_.back(), ticket);
}

void DevicePipeline::follow(Stream stream) { queue_->mark(stream)->order_before(queue_->stream()); }

}  // namespace swapline::aio
