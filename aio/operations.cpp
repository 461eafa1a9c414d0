#include "aio/operations.hpp"

#include "aio/trace.hpp"

namespace swapline {

Transfer::Transfer(std::shared_ptr<aio::Operation> operation) : operation_(std::move(operation)) {}

Transfer& Transfer::operator=(Transfer&& other) noexcept {
  const Transfer replaced(std::exchange(operation_, std::move(other.operation_)));
  return *this;
}

Transfer::~Transfer() {
  if (operation_ && operation_->home.is_current()) operation_->completion.wait();
}

void Transfer::wait() const {
  if (!operation_) return;
  operation_->home.require();
  operation_->completion.wait();
  operation_->reported = true;
  operation_->completion.rethrow();
}

bool Transfer::done(std::chrono::nanoseconds patience) const {
  if (!operation_) return true;
  operation_->home.require();
  return operation_->completion.wait_for(patience);
}

void Transfer::order_before(Stream stream) const {
  if (done() || operation_->events.empty()) return wait();
  for (const auto& event : operation_->events) event->order_before(stream);
}

namespace aio {

Transfer Operations::launch(Task task, std::shared_ptr<Operation> operation) {
  {
    const std::lock_guard lock(mutex_);
    ++in_flight_;
  }
  spawn(std::move(task), [this, operation](std::exception_ptr error) mutable {
    const std::lock_guard lock(mutex_);
    finish(operation, std::move(error));
    if (--in_flight_ == 0) idle_.notify_all();
  });
  return Transfer(std::move(operation));
}

void Operations::fail(const std::shared_ptr<Operation>& operation, std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  finish(operation, std::move(error));
}

void Operations::finish(const std::shared_ptr<Operation>& operation, std::exception_ptr error) {
  if (error) {
    failed_.push_back(operation);
    has_failures_ = true;
  }
  operation->completion.finish(std::move(error));
}

void Operations::drain() {
  std::unique_lock lock(mutex_);
  const trace::Span span = in_flight_ == 0 ? trace::Span() : trace::Span("stall");
  idle_.wait(lock, [this] { return in_flight_ == 0; });
}

void Operations::report_failure() {
  if (!has_failures_) return;
  const std::lock_guard lock(mutex_);
  while (!failed_.empty()) {
    const std::shared_ptr<Operation> operation = std::move(failed_.front());
    failed_.pop_front();
    if (!operation->reported.exchange(true)) operation->completion.rethrow();
  }
  has_failures_ = false;
}

}  // namespace aio
}  // namespace swapline
