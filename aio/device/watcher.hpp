#pragma once

#include <condition_variable>
#include <coroutine>
#include <exception>
#include <map>
#include <mutex>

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

    bool await_ready() const { return has_reached(*flag, value); }
    void await_suspend(std::coroutine_handle<> coroutine) const;
    void await_resume() const { watcher->rethrow_failure(); }
  };

  /// `co_await` this. It throws once the GPU has failed.
  Awaiter until(const Flag& flag, std::uint32_t value) { return {this, &flag, value}; }

  /// Fails every wait, present and future. The first error stands.
  void fail(std::exception_ptr error);
  void rethrow_failure() const;

 private:
  struct Earlier {
    bool operator()(std::uint32_t a, std::uint32_t b) const {
      return static_cast<std::int32_t>(a - b) < 0;
    }
  };
  /// Those that wait for one flag, in order, so that a poll costs the same for any backlog.
  using Line = std::multimap<std::uint32_t, std::coroutine_handle<>, Earlier>;

  std::size_t resume_ready();
  void poll_flags();
  void poll_health();
  void stop();

  DeviceQueue& queue_;
  Workers& workers_;
  mutable std::mutex mutex_;
  std::condition_variable flags_wake_;
  std::condition_variable health_wake_;
  std::map<const Flag*, Line> awaiters_;  // No line is empty.
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::jthread flag_thread_;
  std::jthread health_thread_;
};

}  // namespace swapline::aio
