#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <unordered_map>

#include "aio/engine.hpp"
#include "swapper/optimizer/layout.hpp"

namespace swapline::optimizer {

/// How many tile jobs to keep under way: more than staging can serve, so that the pool paces them.
std::size_t lanes_of(const aio::Engine& engine);
/// Makes any error of `task` name the parameters of `tile`.
aio::Task naming_tile(const Layout& layout, const Tile& tile, aio::Task task);

/// The work that goes on behind the caller's back: tile updates, in the order in which they are
/// needed, and what has to follow them. Thread-safe.
///
/// The first failure is lasting, and no job starts after it. It is thrown only once the running
/// jobs have ended, since the caller may then free the memory that they use.
class Schedule {
 public:
  struct Job {
    const Tile* tile;
    bool implies_weights;  // Afterwards the tile's state will give all of its weights.
    std::function<aio::Task()> work;
  };

  Schedule(aio::Engine& engine, const Layout& layout)
      : engine_(engine), layout_(layout), background_("swapline-step", 1) {}

  void add(std::list<Job> jobs);
  /// Moves these tiles' jobs to the front, and waits for them.
  void wait_for(const std::vector<Tile*>& tiles);
  void wait_for_all_tiles();
  bool will_imply_weights(const Tile& tile);

  /// Runs blocking actions one at a time, in order.
  void in_background(std::function<void()> action);

  /// Waits for everything, and throws nothing.
  void drain();
  void rethrow_failure();
  void rethrow_unseen_failure();

 private:
  struct Ticket {
    std::list<Job>::iterator job;
    bool started = false;
    bool awaited = false;
  };

  aio::Detached run_lane();
  aio::Task run_action(std::function<void()> action);
  const Job* next_job();
  void finish(const Job& job, std::exception_ptr error);
  void throw_if_failed(std::unique_lock<std::mutex>& lock);

  aio::Engine& engine_;
  const Layout& layout_;
  std::mutex mutex_;
  std::condition_variable progress_;
  std::list<Job> waiting_;
  std::list<Job> running_;
  std::unordered_map<const Tile*, Ticket> unfinished_;
  std::size_t lanes_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;  // Spares every call the lock.
  bool reported_ = false;             // To the caller.
  std::atomic<std::thread::id> background_thread_;
  aio::Workers background_;
  aio::Operations actions_;
};

}  // namespace swapline::optimizer
