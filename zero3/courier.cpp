#include "zero3/courier.hpp"

namespace swapline::zero3 {

Transfer Courier::send(std::function<void()> errand) {
  return errands_->launch(run(std::move(errand)));
}

aio::Task Courier::run(std::function<void()> errand) {
  co_await thread_.enter();
  try {
    if (!failure_) errand();
  } catch (...) {
    failure_ = std::current_exception();
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Courier::during(const std::function<void()>& pass) {
  failure_ = nullptr;
  errands_.emplace();
  try {
    pass();
  } catch (...) {
    errands_.reset();
    throw;
  }
  errands_.reset();
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace swapline::zero3
