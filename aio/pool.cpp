#include "aio/pool.hpp"

#include <sys/mman.h>

#include <cerrno>
#include <functional>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "aio/memory_limit.hpp"
#include "swapline/units.hpp"

namespace swapline::aio {
namespace {

std::span<std::byte> map_pool(std::size_t size) {
  require_room_for_budget(size);
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    fail(ErrorCode::unavailable, "cannot allocate the memory budget of {}: {}", format_size(size),
         errno_text(errno));
  }
  ::madvise(address, size, MADV_HUGEPAGE);
  // A fork during direct I/O could otherwise leave the data in the child's copy of a page.
  ::madvise(address, size, MADV_DONTFORK);
  return {static_cast<std::byte*>(address), size};
}

}  // namespace

Lease& Lease::operator=(Lease&& other) noexcept {
  release();
  pool_ = std::exchange(other.pool_, nullptr);
  bytes_ = std::exchange(other.bytes_, {});
  return *this;
}

void Lease::release() {
  if (pool_ != nullptr) std::exchange(pool_, nullptr)->give_back(std::exchange(bytes_, {}));
}

void Lease::shrink(std::size_t size) {
  // Moving down into a gap keeps the free memory in one piece.
  const std::lock_guard lock(pool_->mutex_);
  pool_->holding_.give(data() - pool_->memory_.data(), bytes_.size());
  size = std::min(round_up(size), bytes_.size());
  bytes_ = pool_->memory_.subspan(pool_->holding_.take(size).value(), size);
}

Pool::Pool(std::size_t size, std::size_t staging_size, Workers& workers)
    : memory_(map_pool(round_down(size))),
      staging_size_(round_down(staging_size)),
      workers_(workers) {
  // Registering does the same. Without it, the first transfers would pay, and seem slow.
  for (std::size_t at = 0; at < staging_size_; at += block_bytes) memory_[at] = std::byte{0};
  staging_.give(0, staging_size_);
  holding_.give(staging_size_, holding_size());
}

Pool::~Pool() { ::munmap(memory_.data(), memory_.size()); }

Pool::StagingRequest Pool::stage(std::size_t size) {
  if (size > staging_size_) {
    fail(ErrorCode::budget_too_small, "a transfer needs {} of staging, but a budget of {} has {}",
         format_size(size), format_size(memory_.size()), format_size(staging_size_));
  }
  return {{}, this, size};
}

bool Pool::StagingRequest::await_suspend(std::coroutine_handle<> coroutine) {
  if (size == 0) return false;
  const std::lock_guard lock(pool->mutex_);
  if (pool->waiting_.empty()) lease = pool->take(pool->staging_, size);
  if (lease) return false;
  awaiter = coroutine;
  stall = trace::AsyncSpan("stall for memory", {}, size);
  pool->waiting_.push_back(this);
  return true;
}

Lease Pool::hold(std::size_t size) {
  const std::lock_guard lock(mutex_);
  return take(holding_, std::max<std::size_t>(size, 1));
}

void Pool::widen_staging(std::size_t size) {
  const std::lock_guard lock(mutex_);
  if (size <= staging_size_) return;
  const std::size_t more = round_up(size) - staging_size_;
  const auto offset = holding_.take(more);
  if (!offset) return;
  const bool adjoins = *offset == staging_size_;
  (adjoins ? staging_ : holding_).give(*offset, more);
  if (adjoins) staging_size_ += more;
}

Lease Pool::take(FreeRanges& zone, std::size_t size) {
  const auto offset = zone.take(round_up(size));
  return offset ? Lease(this, memory_.subspan(*offset, round_up(size))) : Lease();
}

void Pool::give_back(std::span<std::byte> bytes) {
  const auto offset = static_cast<std::size_t>(bytes.data() - memory_.data());
  const std::lock_guard lock(mutex_);
  (offset < staging_size_ ? staging_ : holding_).give(offset, bytes.size());
  while (!waiting_.empty()) {
    StagingRequest& first = *waiting_.front();
    first.lease = take(staging_, first.size);
    if (!first.lease) break;
    waiting_.pop_front();
    workers_.post(first.awaiter);
  }
}

bool Pool::contains(const std::byte* address) const {
  const std::less<> before;
  return !before(address, memory_.data()) && before(address, memory_.data() + memory_.size());
}

std::size_t Pool::holding_free() const {
  const std::lock_guard lock(mutex_);
  return holding_.total();
}

std::size_t Pool::in_use() const {
  const std::lock_guard lock(mutex_);
  return memory_.size() - staging_.total() - holding_.total();
}

}  // namespace swapline::aio
