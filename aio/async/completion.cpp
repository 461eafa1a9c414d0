#include "aio/async/completion.hpp"

#include "aio/trace.hpp"

namespace swapline::aio {

void Completion::finish(std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  finished_ = true;
  error_ = std::move(error);
  const auto awaiters = std::move(awaiters_);
  lock.unlock();
  wake_.notify_all();
  for (const auto& [workers, coroutine] : awaiters) workers->post(coroutine);
}

void Completion::wait() const {
  std::unique_lock lock(mutex_);
  const trace::Span span = finished_ ? trace::Span() : trace::Span("stall");
  wake_.wait(lock, [this] { return finished_; });
}

bool Completion::wait_for(std::chrono::nanoseconds patience) const {
  std::unique_lock lock(mutex_);
  if (finished_ || patience.count() <= 0) return finished_;
  const trace::Span span("stall");
  return wake_.wait_for(lock, patience, [this] { return finished_; });
}

void Completion::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

bool Completion::enlist(Workers& workers, std::coroutine_handle<> coroutine) {
  const std::lock_guard lock(mutex_);
  if (finished_) return false;
  awaiters_.emplace_back(&workers, coroutine);
  return true;
}

void Join::arrive(const std::exception_ptr& error) {
  if (error && !failed_.exchange(true)) error_ = error;
  if (--outstanding_ == 0) workers_.post(awaiter_);
}

void Join::start(Task task) {
  expect(1);
  spawn(std::move(task), [this](const std::exception_ptr& error) { arrive(error); });
}

struct Turnstile::Entry : std::suspend_always {
  Turnstile* turnstile;

  bool await_suspend(std::coroutine_handle<> coroutine) const {
    const std::lock_guard lock(turnstile->mutex_);
    if (turnstile->vacancies_ == 0) {
      turnstile->queue_.push_back(coroutine);
      return true;
    }
    --turnstile->vacancies_;
    return false;
  }
};

Task Turnstile::pass(Task task) {
  Entry entry{{}, this};
  co_await entry;
  try {
    co_await task;
  } catch (...) {
    leave();
    throw;
  }
  leave();
}

void Turnstile::leave() {
  const std::lock_guard lock(mutex_);
  if (queue_.empty()) {
    ++vacancies_;
    return;
  }
  workers_.post(queue_.front());
  queue_.pop_front();
}

}  // namespace swapline::aio
