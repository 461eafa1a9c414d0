#include "aio/device/feeder.hpp"

#include <chrono>

namespace swapline::aio {
namespace {

// A full queue holds milliseconds of work.
constexpr std::chrono::microseconds poll_interval(200);

class FutureEvent final : public DeviceEvent {
 public:
  explicit FutureEvent(std::shared_future<std::shared_ptr<DeviceEvent>> event)
      : event_(std::move(event)) {}
  void order_before(Stream stream) override { event_.get()->order_before(stream); }

 private:
  std::shared_future<std::shared_ptr<DeviceEvent>> event_;
};

}  // namespace

Feeder::Feeder(DeviceQueue& queue, FlagWatcher& watcher)
    : queue_(queue),
      watcher_(watcher),
      thread_(start_thread("swapline-gpu", [this] { serve(); })) {}

Feeder::~Feeder() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
}

std::shared_ptr<DeviceEvent> Feeder::add(Stream stream, std::deque<Step> steps) {
  Batch batch{queue_.mark(stream), std::move(steps)};
  auto end = std::make_shared<FutureEvent>(batch.end.get_future());
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(batch));
  if (waiting_.size() == 1) feed();
  if (!waiting_.empty()) changed_.notify_all();
  return end;
}

void Feeder::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return waiting_.empty(); });
}

void Feeder::serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    feed();
    if (waiting_.empty()) {
      changed_.notify_all();
      changed_.wait(lock);
    } else {
      changed_.wait_for(lock, poll_interval);
    }
  }
}

void Feeder::feed() {
  for (; !enqueued_.empty(); enqueued_.pop_front()) {
    const auto& [done, commands] = enqueued_.front();
    if (!has_reached(*done.flag, done.value)) break;
    commands_ -= commands;
  }
  try {
    for (; !waiting_.empty(); waiting_.pop_front()) {
      watcher_.rethrow_failure();
      Batch& batch = waiting_.front();
      for (; !batch.steps.empty(); batch.steps.pop_front()) {
        if (!feed_step(batch)) return;
      }
      batch.end.set_value(queue_.mark(queue_.stream()));
    }
  } catch (...) {
    watcher_.fail(std::current_exception());
    for (Batch& batch : std::exchange(waiting_, {}))
      batch.end.set_exception(std::current_exception());
  }
}

bool Feeder::feed_step(Batch& batch) {
  const Step& step = batch.steps.front();
  const std::size_t commands = step.copies.size() + (batch.after ? 4 : 2);
  if (commands_ + commands > queue_.capacity()) return false;
  if (batch.after) std::exchange(batch.after, nullptr)->order_before(queue_.stream());
  queue_.wait_until(*step.gate.flag, step.gate.value);
  for (const Copy& copy : step.copies) queue_.copy(copy.to, copy.from, copy.size);
  queue_.signal(*step.done.flag, step.done.value);
  enqueued_.emplace_back(step.done, commands);
  commands_ += commands;
  return true;
}

}  // namespace swapline::aio
