#include "aio/disk_queue.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "aio/fail.hpp"
#include "aio/seams.hpp"
#include "aio/trace.hpp"
#include "aio/uncached_copy.hpp"

namespace swapline::aio {
namespace {

// Tries in a row without progress, after which a passing error counts as lasting.
constexpr unsigned most_retries = 1000;

// While this much waits for a drive, it is the bound, and not the workers. Such a transfer is also
// too large for the caller to find it in the cache.
constexpr std::uint64_t long_queue = 24_MiB;

}  // namespace

struct DiskQueue::Job : Backlog::Entry {
  std::size_t optional_tail = 0;
  unsigned retries = 0;
  Join* join = nullptr;

  /// Why a request that moved nothing usable has failed.
  Error failure() const {
    const char* action = direction == Direction::read ? "read" : "write";
    if (result < 0) return system_error(static_cast<int>(-result), action, file->path());
    if (direction == Direction::write) return system_error(ENOSPC, action, file->path());
    return file_error(
        ErrorCode::corrupt, file->path(),
        fmt::format("is truncated: it ends before byte {}", offset + size - optional_tail));
  }
};

DiskQueue::Doorbell::Doorbell() : descriptor_(::eventfd(0, EFD_CLOEXEC)) {
  if (descriptor_ < 0) throw refusal(errno, "eventfd");
}

DiskQueue::Doorbell::~Doorbell() { ::close(descriptor_); }

DiskQueue::DiskQueue(const IoOptions& options, std::span<std::byte> pool, Workers& workers)
    : workers_(workers), depth_(options.queue_depth), backlog_(depth_) {
  const BackendSetup setup{depth_, doorbell_.descriptor(), pool};
  backend_ = open_backend(options.backend, setup, report_);
  report_.capabilities.append_range(backend_->capabilities());
  if (options.seams && options.seams->wrap_backend) {
    backend_ = options.seams->wrap_backend(std::move(backend_), setup);
  }
  thread_ = start_thread("swapline-io", [this] { serve(); });
}

DiskQueue::~DiskQueue() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  eventfd_write(doorbell_.descriptor(), 1);
}

Task DiskQueue::transfer(Direction direction, FileRange range) {
  const trace::AsyncSpan span(direction == Direction::read ? "read" : "write",
                              range.file->path().native(), range.size);
  std::vector<Job> jobs(divide_up(range.size, largest_request));
  Join join(workers_);
  join.expect(jobs.size());
  std::size_t at = 0;
  for (Job& job : jobs) {
    const std::size_t size = std::min(largest_request, range.size - at);
    job = {{{direction, range.file, range.offset + at, range.data + at, size}},
           &job == &jobs.back() ? range.optional_tail : 0,
           0,
           &join};
    at += size;
  }
  const Route route = backend_->route_for(*range.file);
  if (route == Route::workers) {
    // A worker that goes on to check or to use the data finds it in its own cache.
    const auto job = [this, &jobs](std::size_t index) { return perform(jobs[index], workers_); };
    co_await workers_.for_each(jobs.size(), workers_.count(), job);
  } else if (route == Route::threads) {
    Workers& threads = blocking_threads();
    for (Job& job : jobs) join.start(perform(job, threads));
  } else {
    enqueue(jobs);
  }
  co_await join;
}

void DiskQueue::stage(std::byte* to, const std::byte* from, std::size_t size) const {
  if (writes_end_in_bursts_) return streaming_copy(to, from, size);
  std::memcpy(to, from, size);
}

void DiskQueue::unstage(std::byte* to, const std::byte* from, std::size_t size) const {
  // This spares the drive work at the workers' cost, so it pays only while they wait for the drive.
  if (reads_wait_for_bursts_) return evicting_copy(to, from, size);
  std::memcpy(to, from, size);
}

Workers& DiskQueue::blocking_threads() {
  const std::lock_guard lock(mutex_);
  if (!blocking_threads_)
    blocking_threads_.emplace("swapline-pio", std::min(depth_, most_blocking_threads));
  return *blocking_threads_;
}

Task DiskQueue::perform(Job& job, Workers& threads) {
  if (!threads.has_this_thread()) co_await threads.enter();
  do {
    backend_->perform(job);
  } while (!settle(job));
}

void DiskQueue::enqueue(std::span<Job> jobs) {
  bool wake = false;
  {
    const std::lock_guard lock(mutex_);
    for (Job& job : jobs) backlog_.add(job);
    wake = std::exchange(asleep_, false);
  }
  if (wake) eventfd_write(doorbell_.descriptor(), 1);
}

void DiskQueue::serve() {
  std::vector<Request*> batch;
  std::vector<Request*> finished;
  while (true) {
    {
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      if (!finished.empty()) {
        const auto now = std::chrono::steady_clock::now();
        // Counted before a burst lands, since after one even a busy drive's queue is short.
        reads_wait_for_bursts_ = backlog_.has_bursty_lane(Direction::read, long_queue);
        for (Request* request : finished) backlog_.land(static_cast<Job&>(*request), now);
        writes_end_in_bursts_ = backlog_.has_bursty_lane(Direction::write);
      }
      backlog_.take(batch);
      asleep_ = !backlog_.is_full();  // Otherwise only a completion can help, and that rings.
    }
    // The drive gets its next requests first, since a worker that wakes may take this core.
    if (!batch.empty()) backend_->submit(batch);
    batch.clear();
    for (Request* request : finished) {
      if (Job& job = static_cast<Job&>(*request); !settle(job)) try_again(job);
    }
    finished.clear();

    backend_->reap(finished);
    if (finished.empty()) {
      eventfd_t rings = 0;
      eventfd_read(doorbell_.descriptor(), &rings);
      backend_->reap(finished);
    }
  }
}

void DiskQueue::try_again(Job& job) {
  const std::lock_guard lock(mutex_);
  backlog_.add(job);
  eventfd_write(doorbell_.descriptor(), 1);
}

/// Acts on a completion. Returns false if the job, now advanced, must be submitted again.
bool DiskQueue::settle(Job& job) {
  const auto moved = static_cast<std::size_t>(std::max<std::int64_t>(job.result, 0));
  (job.direction == Direction::read ? bytes_read_ : bytes_written_) += moved;
  if (moved + job.optional_tail >= job.size) {
    job.join->arrive(nullptr);
    return true;
  }
  // Direct I/O can go on only from a block boundary.
  const std::size_t progress = job.file->is_direct() ? round_down(moved) : moved;
  if (progress > 0) {
    job.offset += progress;
    job.data += progress;
    job.size -= progress;
    job.retries = 0;
    return false;
  }
  const bool may_pass = job.result == -EINTR || job.result == -EAGAIN || moved > 0;
  if (may_pass && ++job.retries < most_retries) {
    if (job.result == -EAGAIN) std::this_thread::sleep_for(std::chrono::microseconds(job.retries));
    return false;
  }
  job.join->arrive(std::make_exception_ptr(job.failure()));
  return true;
}

}  // namespace swapline::aio
