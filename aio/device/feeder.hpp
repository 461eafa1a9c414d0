#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "aio/device/watcher.hpp"

namespace swapline::aio {

/// Puts transfers into a GPU's queue, in order. That queue is finite, and a call that overfills it
/// blocks, so what does not fit is left to a thread that adds it as room appears. Thread-safe.
class Feeder {
 public:
  struct Count {
    Flag* flag;
    std::uint32_t value;
  };

  /// The GPU waits for `gate`, copies, and then sets `done`.
  struct Step {
    Count gate;
    std::vector<Copy> copies;
    Count done;
  };

  Feeder(DeviceQueue& queue, FlagWatcher& watcher);
  Feeder(const Feeder&) = delete;
  Feeder& operator=(const Feeder&) = delete;
  ~Feeder();

  /// In one step. Two such steps fit into the queue together.
  std::size_t most_copies() const { return queue_.capacity() / 2 - 4; }

  /// The steps follow the work that `stream` holds now. To order a stream after the result waits
  /// until they are all enqueued, so no stream ever depends on a driver call yet to be made.
  std::shared_ptr<DeviceEvent> add(Stream stream, std::deque<Step> steps);

  /// Waits until everything is enqueued.
  void drain();

 private:
  struct Batch {
    std::shared_ptr<DeviceEvent> after;  // Null once the queue follows it.
    std::deque<Step> steps;
    std::promise<std::shared_ptr<DeviceEvent>> end{};
  };

  void serve();
  void feed();
  bool feed_step(Batch& batch);

  DeviceQueue& queue_;
  FlagWatcher& watcher_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> waiting_;
  std::deque<std::pair<Count, std::size_t>> enqueued_;  // Each step's end, and its commands.
  std::size_t commands_ = 0;
  bool stopping_ = false;
  std::jthread thread_;
};

}  // namespace swapline::aio
