#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "aio/async/completion.hpp"
#include "aio/device/runtime.hpp"
#include "aio/fork.hpp"
#include "swapline/transfer.hpp"

namespace swapline::aio {

/// What a `Transfer` refers to.
struct Operation {
  HomeProcess home;
  Completion completion;
  std::atomic<bool> reported = false;                // Someone has been given its outcome.
  std::vector<std::shared_ptr<DeviceEvent>> events;  // Empty if only the host can wait for it.
};

/// The operations of one object, so that it can wait for them and no failure goes unseen.
/// Thread-safe. Destruction waits.
class Operations {
 public:
  Operations() = default;
  Operations(const Operations&) = delete;
  Operations& operator=(const Operations&) = delete;
  ~Operations() { drain(); }

  /// Starts `task` on this thread, with its outcome going to `operation`.
  Transfer launch(Task task, std::shared_ptr<Operation> operation = std::make_shared<Operation>());

  /// Ends an operation that never got to be launched.
  void fail(const std::shared_ptr<Operation>& operation, std::exception_ptr error);

  /// Waits until nothing is in flight.
  void drain();

  /// Throws the oldest failure that has not been reported yet, once.
  void report_failure();

 private:
  void finish(const std::shared_ptr<Operation>& operation, std::exception_ptr error);

  std::mutex mutex_;
  std::condition_variable idle_;
  std::size_t in_flight_ = 0;
  std::atomic<bool> has_failures_ = false;  // Spares every call the lock.
  std::deque<std::shared_ptr<Operation>> failed_;
};

}  // namespace swapline::aio
