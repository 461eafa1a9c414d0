#include "aio/device/watcher.hpp"

#include <sys/prctl.h>

#include <algorithm>
#include <chrono>

namespace swapline::aio {
namespace {

using namespace std::chrono_literals;

// A 4 MiB copy takes about 100 us. Polling slows down while a long kernel holds the queue up.
constexpr auto shortest_pause = 10us;
constexpr auto longest_pause = 200us;
constexpr auto health_interval = 100ms;

}  // namespace

FlagWatcher::FlagWatcher(DeviceQueue& queue, Workers& workers) : queue_(queue), workers_(workers) {
  try {
    flag_thread_ = start_thread("swapline-gpu", [this] { poll_flags(); });
    health_thread_ = start_thread("swapline-gpu", [this] { poll_health(); });
  } catch (...) {
    stop();
    throw;
  }
}

FlagWatcher::~FlagWatcher() { stop(); }

void FlagWatcher::stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  flags_wake_.notify_all();
  health_wake_.notify_all();
}

void FlagWatcher::Awaiter::await_suspend(std::coroutine_handle<> coroutine) const {
  const std::lock_guard lock(watcher->mutex_);
  watcher->awaiters_[flag].emplace(value, coroutine);
  watcher->flags_wake_.notify_one();
}

void FlagWatcher::fail(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = std::move(error);
}

void FlagWatcher::rethrow_failure() const {
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

std::size_t FlagWatcher::resume_ready() {
  std::size_t resumed = 0;
  for (auto& [flag, line] : awaiters_) {
    for (; !line.empty() && (failure_ || has_reached(*flag, line.begin()->first)); ++resumed) {
      workers_.post(line.extract(line.begin()).mapped());
    }
  }
  std::erase_if(awaiters_, [](const auto& entry) { return entry.second.empty(); });
  return resumed;
}

void FlagWatcher::poll_flags() {
  ::prctl(PR_SET_TIMERSLACK, 1000);  // The default adds 50 us to every pause.
  std::unique_lock lock(mutex_);
  auto pause = shortest_pause;
  while (!stopping_) {
    pause = resume_ready() > 0 ? shortest_pause : std::min(pause + 2us, longest_pause);
    if (awaiters_.empty()) {
      flags_wake_.wait(lock);
    } else {
      flags_wake_.wait_for(lock, pause);
    }
  }
}

void FlagWatcher::poll_health() {
  std::unique_lock lock(mutex_);
  while (!health_wake_.wait_for(lock, health_interval, [this] { return stopping_; })) {
    if (awaiters_.empty()) continue;
    lock.unlock();
    try {
      queue_.check();
    } catch (...) {
      fail(std::current_exception());
    }
    lock.lock();
  }
}

}  // namespace swapline::aio
