#include "swapper/optimizer/schedule.hpp"

#include <algorithm>

namespace swapline::optimizer {

std::size_t lanes_of(const aio::Engine& engine) {
  return engine.workers.count() + engine.pool.staging_size() / 512_KiB;
}

aio::Task naming_tile(const Layout& layout, const Tile& tile, aio::Task task) {
  try {
    co_await task;
  } catch (const Error& error) {
    throw layout.about(tile, error);
  }
}

void Schedule::add(std::list<Job> jobs) {
  std::size_t new_lanes = 0;
  {
    const std::lock_guard lock(mutex_);
    for (auto job = jobs.begin(); job != jobs.end(); ++job) unfinished_[job->tile] = {job};
    new_lanes = std::min(jobs.size(), lanes_of(engine_) - lanes_);
    lanes_ += new_lanes;
    waiting_.splice(waiting_.end(), jobs);
  }
  for (; new_lanes > 0; --new_lanes) run_lane().start();
}

aio::Detached Schedule::run_lane() {
  co_await engine_.workers.enter();
  while (const Job* const job = next_job()) {
    std::exception_ptr error;
    try {
      co_await naming_tile(layout_, *job->tile, job->work());
    } catch (...) {
      error = std::current_exception();
    }
    finish(*job, std::move(error));
    co_await engine_.workers.give_way();
  }
}

void Schedule::finish(const Job& job, std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  if (error && !failed_.exchange(true)) failure_ = std::move(error);
  const Ticket ticket = unfinished_.extract(job.tile).mapped();
  running_.erase(ticket.job);
  if (ticket.awaited) progress_.notify_all();
}

/// Null ends the lane, which may touch nothing after that.
const Schedule::Job* Schedule::next_job() {
  const std::lock_guard lock(mutex_);
  if (failure_ || waiting_.empty()) {
    if (--lanes_ == 0) progress_.notify_all();
    return nullptr;
  }
  unfinished_.at(waiting_.front().tile).started = true;
  running_.splice(running_.end(), waiting_, waiting_.begin());
  return &running_.back();
}

void Schedule::wait_for(const std::vector<Tile*>& tiles) {
  std::unique_lock lock(mutex_);
  for (auto tile = tiles.rbegin(); tile != tiles.rend() && !waiting_.empty(); ++tile) {
    const auto found = unfinished_.find(*tile);
    if (found == unfinished_.end() || found->second.started) continue;
    waiting_.splice(waiting_.begin(), waiting_, found->second.job);
  }
  // From the last, which spares this thread most of the wake-ups.
  for (auto tile = tiles.rbegin(); tile != tiles.rend(); ++tile) {
    const auto found = unfinished_.find(*tile);
    if (found == unfinished_.end()) continue;
    found->second.awaited = true;
    const aio::trace::Span span("stall");
    progress_.wait(lock, [&] { return failure_ || !unfinished_.contains(*tile); });
  }
  throw_if_failed(lock);
}

void Schedule::wait_for_all_tiles() {
  const aio::trace::Span span("stall");
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [this] { return lanes_ == 0; });
  throw_if_failed(lock);
}

bool Schedule::will_imply_weights(const Tile& tile) {
  const std::lock_guard lock(mutex_);
  const auto found = unfinished_.find(&tile);
  return found != unfinished_.end() && found->second.job->implies_weights;
}

void Schedule::in_background(std::function<void()> action) {
  actions_.launch(run_action(std::move(action))).detach();
}

aio::Task Schedule::run_action(std::function<void()> action) {
  co_await background_.enter();
  background_thread_ = std::this_thread::get_id();
  try {
    action();
  } catch (...) {
    const std::lock_guard lock(mutex_);
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void Schedule::drain() {
  actions_.drain();
  std::unique_lock lock(mutex_);
  progress_.wait(lock, [this] { return lanes_ == 0; });
}

void Schedule::rethrow_failure() {
  if (!failed_) return;
  std::unique_lock lock(mutex_);
  throw_if_failed(lock);
}

void Schedule::rethrow_unseen_failure() {
  std::unique_lock lock(mutex_);
  if (!reported_) throw_if_failed(lock);
}

void Schedule::throw_if_failed(std::unique_lock<std::mutex>& lock) {
  if (!failure_) return;
  progress_.wait(lock, [this] { return lanes_ == 0; });
  reported_ |= std::this_thread::get_id() != background_thread_;
  std::rethrow_exception(failure_);
}

}  // namespace swapline::optimizer
