#include "aio/async/workers.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <memory>

#include "aio/async/completion.hpp"
#include "aio/fail.hpp"

namespace swapline::aio {
namespace {

thread_local const Workers* employer = nullptr;

struct Sweep {
  std::function<Task(std::size_t)> job;
  std::size_t count;
  std::atomic<std::size_t> next = 0;
};

Task run_lane(Workers& workers, Sweep& sweep) {
  co_await workers.enter();
  try {
    for (std::size_t index = sweep.next++; index < sweep.count; index = sweep.next++) {
      co_await sweep.job(index);
      if (sweep.next < sweep.count) co_await workers.give_way();
    }
  } catch (...) {
    sweep.next = sweep.count;
    throw;
  }
}

}  // namespace

IeeeScope::IeeeScope() {
  std::fegetenv(&saved_);
  std::fesetenv(FE_DFL_ENV);
}

IeeeScope::~IeeeScope() { std::fesetenv(&saved_); }

std::jthread start_thread(const char* name, std::function<void()> body) {
  try {
    return std::jthread([name, body = std::move(body)] {
      sigset_t all;
      sigfillset(&all);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
      pthread_sigmask(SIG_BLOCK, &all, nullptr);
      pthread_setname_np(pthread_self(), name);
      const IeeeScope ieee;
      body();
    });
  } catch (const std::system_error& error) {
    fail(ErrorCode::unavailable, "cannot start a thread: {}", error.what());
  }
}

unsigned default_thread_count() {
  constexpr int most = 16;
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return most;
  return std::min(CPU_COUNT(&allowed), most);
}

Workers::Workers(const char* name, unsigned count) {
  try {
    while (threads_.size() < count) threads_.push_back(start_thread(name, [this] { serve(); }));
  } catch (...) {
    stop();
    throw;
  }
}

Workers::~Workers() { stop(); }

void Workers::stop() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
  wake_.notify_all();
}

void Workers::post(std::coroutine_handle<> coroutine) {
  {
    const std::lock_guard lock(mutex_);
    ready_.push_back(coroutine);
  }
  wake_.notify_one();
}

bool Workers::has_this_thread() const { return employer == this; }

bool Workers::has_ready() const {
  const std::lock_guard lock(mutex_);
  return !ready_.empty();
}

void Workers::serve() {
  employer = this;
  std::unique_lock lock(mutex_);
  while (true) {
    wake_.wait(lock, [this] { return stopping_ || !ready_.empty(); });
    if (ready_.empty()) return;
    const std::coroutine_handle<> coroutine = ready_.front();
    ready_.pop_front();
    if (active_++ == 0) active_since_ = std::chrono::steady_clock::now();
    lock.unlock();
    coroutine.resume();
    lock.lock();
    if (--active_ == 0) active_time_ += std::chrono::steady_clock::now() - active_since_;
  }
}

std::chrono::nanoseconds Workers::active_time() const {
  const std::lock_guard lock(mutex_);
  if (active_ == 0) return active_time_;
  return active_time_ + (std::chrono::steady_clock::now() - active_since_);
}

Task Workers::for_each(std::size_t count, std::size_t lanes, std::function<Task(std::size_t)> job) {
  if (count == 1) {
    co_await job(0);  // Spares small calls two thread switches.
    co_return;
  }
  Sweep sweep{std::move(job), count};
  Join join(*this);
  for (std::size_t lane = 0; lane < std::min(lanes, count); ++lane) {
    join.start(run_lane(*this, sweep));
  }
  co_await join;
}

void run_blocking(Task task) {
  const auto completion = std::make_shared<Completion>();
  {
    const IeeeScope ieee;
    spawn(std::move(task),
          [completion](std::exception_ptr error) { completion->finish(std::move(error)); });
  }
  completion->wait();
  completion->rethrow();
}

}  // namespace swapline::aio
