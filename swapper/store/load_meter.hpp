#pragma once

#include <chrono>
#include <cstdint>
#include <mutex>
#include <vector>

namespace swapline::store {

/// Estimates how fast each drive of a store can go, from its recent traffic. Thread-safe.
class LoadMeter {
 public:
  void set_drive_count(std::size_t count) { drives_.resize(count); }  // Before any traffic.

  void begin(std::size_t drive);
  void end(std::size_t drive, std::uint64_t bytes);

  /// Each drive's fraction of what they can move together.
  std::vector<double> shares() const;

 private:
  struct Load {
    std::size_t outstanding = 0;
    // All drives start out equal, on evidence that the first transfers outweigh.
    double bytes = 1e6;
    double seconds = 1e-3;
  };

  void advance();

  mutable std::mutex mutex_;
  std::vector<Load> drives_;
  std::size_t outstanding_ = 0;
  std::chrono::steady_clock::time_point last_event_;
};

}  // namespace swapline::store
