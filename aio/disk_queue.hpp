#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "aio/async/completion.hpp"
#include "aio/backlog.hpp"

namespace swapline::aio {

/// A range of a file and its memory. For a direct file, all of it is aligned to blocks.
struct FileRange {
  const File* file;
  std::uint64_t offset;
  std::byte* data;
  std::size_t size;
  std::size_t optional_tail = 0;  // Bytes at the end that a read may find missing.
};

/// Feeds a backend from one thread of its own, since the kernel may cancel the requests of a thread
/// that exits. Some files take another `Route`. On each, it checks every completion, and finishes
/// short and interrupted transfers. Thread-safe.
class DiskQueue {
 public:
  static constexpr std::size_t largest_request = 4_MiB;

  DiskQueue(const IoOptions& options, std::span<std::byte> pool, Workers& workers);
  DiskQueue(const DiskQueue&) = delete;
  DiskQueue& operator=(const DiskQueue&) = delete;
  ~DiskQueue();

  /// Moves the whole range, or throws.
  Task transfer(Direction direction, FileRange range);

  Backend& backend() { return *backend_; }
  const IoReport& report() const { return report_; }
  unsigned depth() const { return depth_; }
  /// Copy into staging that is about to be written, and out of staging that has just been read
  /// into, in the way that suits the drive.
  void stage(std::byte* to, const std::byte* from, std::size_t size) const;
  void unstage(std::byte* to, const std::byte* from, std::size_t size) const;
  std::uint64_t bytes_moved(Direction direction) const {
    return direction == Direction::read ? bytes_read_ : bytes_written_;
  }

 private:
  struct Job;

  class Doorbell {
   public:
    Doorbell();
    Doorbell(const Doorbell&) = delete;
    Doorbell& operator=(const Doorbell&) = delete;
    ~Doorbell();
    int descriptor() const { return descriptor_; }

   private:
    int descriptor_;
  };

  Workers& blocking_threads();
  Task perform(Job& job, Workers& threads);
  void enqueue(std::span<Job> jobs);
  void serve();
  bool settle(Job& job);
  void try_again(Job& job);

  Workers& workers_;
  unsigned depth_;
  Doorbell doorbell_;
  IoReport report_;
  std::unique_ptr<Backend> backend_;
  std::atomic<std::uint64_t> bytes_read_ = 0;
  std::atomic<std::uint64_t> bytes_written_ = 0;
  std::atomic<bool> reads_wait_for_bursts_ = false;
  std::atomic<bool> writes_end_in_bursts_ = false;

  std::mutex mutex_;
  Backlog backlog_;
  bool asleep_ = false;
  bool stopping_ = false;
  std::optional<Workers> blocking_threads_;  // Started when first needed.
  std::jthread thread_;
};

}  // namespace swapline::aio
