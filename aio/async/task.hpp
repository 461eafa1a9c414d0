#pragma once

#include <atomic>
#include <coroutine>
#include <exception>
#include <utility>

namespace swapline::aio {

/// A coroutine that starts when it is awaited, and passes its exception to the awaiter.
class [[nodiscard]] Task {
 public:
  struct promise_type {
    std::coroutine_handle<> awaiter;
    std::exception_ptr error;
    // The task and its awaiter both set this, and whoever comes second goes on. Unlike symmetric
    // transfer, that keeps the stack flat in builds without tail calls.
    std::atomic<bool> rendezvous = false;

    struct Handover : std::suspend_always {
      static void await_suspend(std::coroutine_handle<promise_type> task) noexcept {
        if (task.promise().rendezvous.exchange(true)) task.promise().awaiter.resume();
      }
    };

    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    static std::suspend_always initial_suspend() { return {}; }
    static Handover final_suspend() noexcept { return {}; }
    static void return_void() {}
    void unhandled_exception() { error = std::current_exception(); }
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Task& operator=(Task&&) = delete;
  ~Task() {
    if (handle_) handle_.destroy();
  }

  static bool await_ready() { return false; }
  bool await_suspend(std::coroutine_handle<> awaiter) {
    handle_.promise().awaiter = awaiter;
    handle_.resume();
    return !handle_.promise().rendezvous.exchange(true);
  }
  void await_resume() const {
    if (handle_.promise().error) std::rethrow_exception(handle_.promise().error);
  }

 private:
  using Handle = std::coroutine_handle<promise_type>;
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

/// A coroutine that frees itself.
///
/// It must not start within the call that creates it. GCC 16 counts that call and the body as two
/// owners of the frame, without atomics, so a body that moved to another thread would race with it.
class [[nodiscard]] Detached {
 public:
  struct promise_type {
    Detached get_return_object() {
      return Detached(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    static std::suspend_always initial_suspend() { return {}; }
    static std::suspend_never final_suspend() noexcept { return {}; }
    static void return_void() {}
    static void unhandled_exception() { std::terminate(); }
  };

  /// Runs it here until it first suspends.
  void start() && { handle_.resume(); }

 private:
  explicit Detached(std::coroutine_handle<> handle) : handle_(handle) {}

  std::coroutine_handle<> handle_;
};

/// Runs `task` here until it first suspends. Once it has ended and released all that it held,
/// calls `finished` with its exception, or with null.
template <class Callback>
void spawn(Task task, Callback finished) {
  constexpr auto supervise = [](Task given, Callback report) static -> Detached {
    std::exception_ptr error;
    try {
      Task running = std::move(given);
      co_await running;
    } catch (...) {
      error = std::current_exception();
    }
    report(std::move(error));
  };
  supervise(std::move(task), std::move(finished)).start();
}

}  // namespace swapline::aio
