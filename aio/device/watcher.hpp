#pragma once

#include <condition_variable>
#include <coroutine>
#include <exception>
#include <mutex>
#include <vector>

#include "aio/async/workers.hpp"
#include "aio/device/runtime.hpp"

namespace swapline::aio {

/// Resumes coroutines when the flags of one queue advance, or when its GPU fails. Thread-safe.
///
/// It takes two threads. The one that reads flags makes no driver call, because the driver can be
/// locked by an application thread (in cudaFree, say) that waits for these very coroutines.
class FlagWatcher {
 public:
  FlagWatcher(DeviceQueue& queue, Workers& workers);
  FlagWatcher(const FlagWatcher&) = delete;
  FlagWatcher& operator=(const FlagWatcher&) = delete;
  ~FlagWatcher();

  struct Awaiter {
    FlagWatcher* watcher;
    const Flag* flag;
    std::uint32_t value;
    std::coroutine_handle<> coroutine{};

    bool await_ready() const { return has_reached(*flag, value); }
    bool await_suspend(std::coroutine_handle<> suspended);
    void await_resume() const { watcher->rethrow_failure(); }
  };

  /// `co_await` this. It throws once the GPU has failed.
  Awaiter until(const Flag& flag, std::uint32_t value) { return {this, &flag, value}; }

  /// Fails every wait, present and future. The first error stands.
  void fail(std::exception_ptr error);
  void rethrow_failure() const;

 private:
  void poll_flags();
  void poll_health();
  void stop();

  DeviceQueue& queue_;
  Workers& workers_;
  mutable std::mutex mutex_;
  std::condition_variable flags_wake_;
  std::condition_variable health_wake_;
  std::vector<Awaiter*> awaiters_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::jthread flag_thread_;
  std::jthread health_thread_;
};

}  // namespace swapline::aio
