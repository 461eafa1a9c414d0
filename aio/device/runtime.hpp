#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "swapline/place.hpp"

// All that the GPU pipeline asks of a GPU. Every call throws an `Error` on failure.
namespace swapline::aio {

/// A counter that both the host and the GPU can see. It wraps around.
using Flag = std::atomic<std::uint32_t>;

inline bool has_reached(const Flag& flag, std::uint32_t value) {
  return static_cast<std::int32_t>(flag.load(std::memory_order_acquire) - value) >= 0;
}

struct Copy {
  std::byte* to;
  const std::byte* from;
  std::size_t size;
};

/// A point in a stream. While the queue that marked it lives, destroying this makes no driver call.
class DeviceEvent {
 public:
  virtual ~DeviceEvent() = default;
  virtual void order_before(Stream stream) = 0;
};

/// Work that one GPU does in order, without the host. Thread-safe.
class DeviceQueue {
 public:
  static constexpr std::size_t flag_count = 64;

  virtual ~DeviceQueue() = default;

  /// Zeroed flags for `wait_until` and `signal`.
  virtual std::span<Flag> flags() = 0;

  virtual Stream stream() = 0;
  /// How many commands can be pending, with a margin, before enqueuing blocks.
  virtual std::size_t capacity() = 0;

  virtual void wait_until(const Flag& flag, std::uint32_t value) = 0;
  virtual void copy(void* to, const void* from, std::size_t size) = 0;
  virtual void signal(Flag& flag, std::uint32_t value) = 0;
  /// The end of the work that `stream`, the queue's own or another on its GPU, holds now.
  virtual std::shared_ptr<DeviceEvent> mark(Stream stream) = 0;

  virtual void check() = 0;        // Throws if the GPU has failed.
  virtual void synchronize() = 0;  // Blocks until every stream of the GPU is idle.
  virtual bool owns(const void* address) = 0;
  virtual bool is_capturing(Stream stream) = 0;  // Its work goes into a graph, and is not run.
};

class DeviceRuntime {
 public:
  virtual ~DeviceRuntime() = default;

  /// Throws `unavailable`, with the reason, rather than return zero.
  virtual int count() = 0;
  virtual std::string describe(int gpu) = 0;
  virtual std::unique_ptr<DeviceQueue> open(int gpu) = 0;

  /// Page-locks `memory` for every GPU, by way of `gpu`, for as long as the result lives.
  virtual std::shared_ptr<void> pin(int gpu, std::span<std::byte> memory) = 0;

  virtual std::shared_ptr<std::byte> allocate(int gpu, std::size_t size) = 0;
  virtual void copy_now(int gpu, void* to, const void* from, std::size_t size) = 0;
  virtual void finish(Place place) = 0;  // Blocks until this stream is idle.
};

/// Throws `unavailable` in a build without CUDA. Touches no driver by itself.
std::shared_ptr<DeviceRuntime> cuda_runtime();

}  // namespace swapline::aio
