#pragma once

#include <atomic>
#include <coroutine>
#include <cstddef>
#include <deque>
#include <mutex>
#include <span>

#include "aio/async/workers.hpp"
#include "aio/free_ranges.hpp"
#include "aio/trace.hpp"

namespace swapline::aio {

class Pool;

/// Whole blocks of the pool, given back on destruction. It must not outlive the pool.
class Lease {
 public:
  Lease() = default;
  Lease(Lease&& other) noexcept { *this = std::move(other); }
  Lease& operator=(Lease&& other) noexcept;
  ~Lease() { release(); }

  explicit operator bool() const { return pool_ != nullptr; }
  std::byte* data() const { return bytes_.data(); }
  std::size_t size() const { return bytes_.size(); }
  void release();
  /// Keeps `size` bytes of a lease from `Pool::hold`. They may be elsewhere, without the contents.
  void shrink(std::size_t size);

 private:
  friend class Pool;
  Lease(Pool* pool, std::span<std::byte> bytes) : pool_(pool), bytes_(bytes) {}

  Pool* pool_ = nullptr;
  std::span<std::byte> bytes_;
};

/// The memory budget, mapped once and pinned by the backend and the GPU runtime. Thread-safe.
///
/// It has two zones. Staging is lent for the length of one transfer, and whoever holds some asks
/// for no more, so a wait for it always ends. The rest is held for as long as caches and
/// prefetches like, and is never waited for, so they cannot starve a transfer.
class Pool {
 public:
  Pool(std::size_t size, std::size_t staging_size, Workers& workers);
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  struct StagingRequest : std::suspend_always {
    Pool* pool;
    std::size_t size;
    Lease lease{};
    std::coroutine_handle<> awaiter{};
    trace::AsyncSpan stall{};

    bool await_suspend(std::coroutine_handle<> coroutine);
    Lease await_resume() {
      stall = {};
      return std::move(lease);
    }
  };

  /// `co_await` this for a lease on staging. Requests are served in order.
  StagingRequest stage(std::size_t size);

  /// A lease that may be kept, or an empty one if there is no room now.
  Lease hold(std::size_t size);

  /// Makes staging at least this large, unless the memory for that is being held.
  void widen_staging(std::size_t size);

  std::span<std::byte> memory() const { return memory_; }
  bool contains(const std::byte* address) const;
  std::size_t staging_size() const { return staging_size_; }
  std::size_t holding_size() const { return memory_.size() - staging_size_; }
  std::size_t holding_free() const;
  std::size_t in_use() const;

 private:
  friend class Lease;
  Lease take(FreeRanges& zone, std::size_t size);
  void give_back(std::span<std::byte> bytes);

  std::span<std::byte> memory_;
  std::atomic<std::size_t> staging_size_;
  Workers& workers_;
  mutable std::mutex mutex_;
  FreeRanges staging_;
  FreeRanges holding_;
  std::deque<StagingRequest*> waiting_;
};

}  // namespace swapline::aio
