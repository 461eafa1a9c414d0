#pragma once

#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <coroutine>
#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "aio/async/task.hpp"

namespace swapline::aio {

/// Rounds to nearest and keeps denormals while it lives, whatever the application has set.
class IeeeScope {
 public:
  IeeeScope();
  IeeeScope(const IeeeScope&) = delete;
  IeeeScope& operator=(const IeeeScope&) = delete;
  ~IeeeScope();

 private:
  std::fenv_t saved_{};
};

/// Starts a library thread: it takes no signals, and computes within an `IeeeScope`.
std::jthread start_thread(const char* name, std::function<void()> body);

/// One for each core that this process may use, up to 16.
unsigned default_thread_count();

/// The threads on which coroutines resume. They must be idle when this is destroyed.
class Workers {
 public:
  Workers(const char* name, unsigned count);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  unsigned count() const { return static_cast<unsigned>(threads_.size()); }
  bool has_this_thread() const;
  void post(std::coroutine_handle<> coroutine);

  /// For how long, so far, at least one of the threads has been working.
  std::chrono::nanoseconds active_time() const;

  /// `co_await` this to go on on one of these threads.
  auto enter() {
    struct Awaiter : std::suspend_always {
      Workers* workers;
      void await_suspend(std::coroutine_handle<> coroutine) const { workers->post(coroutine); }
    };
    return Awaiter{{}, this};
  }

  /// `co_await` this in a loop that may never suspend, to let whatever else is ready go first.
  auto give_way() {
    struct Awaiter : std::suspend_always {
      Workers* workers;
      bool await_ready() const { return !workers->has_ready(); }
      void await_suspend(std::coroutine_handle<> coroutine) const { workers->post(coroutine); }
    };
    return Awaiter{{}, this};
  }

  /// Runs `job(0)` to `job(count - 1)`, started in order with at most `lanes` under way. After a
  /// failure no more start, and the first error is thrown once the others have ended.
  Task for_each(std::size_t count, std::size_t lanes, std::function<Task(std::size_t)> job);

 private:
  bool has_ready() const;
  void serve();
  void stop();

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::coroutine_handle<>> ready_;
  unsigned active_ = 0;
  std::chrono::steady_clock::time_point active_since_;
  std::chrono::nanoseconds active_time_{};
  bool stopping_ = false;
  std::vector<std::jthread> threads_;
};

/// Runs `task` to its end, starting on this thread, and throws what it throws.
void run_blocking(Task task);

}  // namespace swapline::aio
