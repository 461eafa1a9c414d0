#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <coroutine>
#include <deque>
#include <exception>
#include <mutex>
#include <vector>

#include "aio/async/workers.hpp"

// The ways in which coroutines wait for one another.
namespace swapline::aio {

/// An outcome that arrives once, for any number of threads and coroutines.
class Completion {
 public:
  void finish(std::exception_ptr error);

  void wait() const;
  bool wait_for(std::chrono::nanoseconds patience) const;

  /// These two are meaningful once it has finished.
  bool failed() const { return error_ != nullptr; }
  void rethrow() const;

  /// `co_await` this to go on, on `workers`, once it has finished. Throws if it failed.
  auto resume_on(Workers& workers) {
    struct Awaiter : std::suspend_always {
      Completion* completion;
      Workers* workers;
      bool await_suspend(std::coroutine_handle<> coroutine) const {
        return completion->enlist(*workers, coroutine);
      }
      void await_resume() const { completion->rethrow(); }
    };
    return Awaiter{{}, this, &workers};
  }

 private:
  bool enlist(Workers& workers, std::coroutine_handle<> coroutine);

  mutable std::mutex mutex_;
  mutable std::condition_variable wake_;
  bool finished_ = false;
  std::exception_ptr error_;
  std::vector<std::pair<Workers*, std::coroutine_handle<>>> awaiters_;
};

/// Counts outstanding work for one coroutine, which must `co_await` it exactly once. That resumes
/// when all of the work has ended, and throws the first error.
class Join {
 public:
  explicit Join(Workers& workers) : workers_(workers) {}

  void expect(std::size_t count) { outstanding_ += count; }
  void arrive(const std::exception_ptr& error);
  void start(Task task);

  static bool await_ready() { return false; }
  bool await_suspend(std::coroutine_handle<> coroutine) {
    awaiter_ = coroutine;
    return --outstanding_ > 0;
  }
  void await_resume() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  Workers& workers_;
  std::atomic<std::size_t> outstanding_ = 1;  // One more than the work, until it is awaited.
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  std::coroutine_handle<> awaiter_;
};

/// Lets a fixed number of tasks run at a time, in the order in which they came.
class Turnstile {
 public:
  Turnstile(Workers& workers, std::size_t width) : workers_(workers), vacancies_(width) {}

  Task pass(Task task);

 private:
  struct Entry;
  void leave();

  Workers& workers_;
  std::mutex mutex_;
  std::size_t vacancies_;
  std::deque<std::coroutine_handle<>> queue_;
};

}  // namespace swapline::aio
