#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "aio/backends/backend.hpp"
#include "aio/burst_meter.hpp"

namespace swapline::aio {

/// The requests that wait for the backend, and the choice of which go next.
///
/// Some drives, virtual ones above all, report completions in bursts. If all buffers were in one
/// burst, the drive would then stand idle while they are checked, copied and refilled. So such a
/// drive is given about half of the bytes that are queued for it, and the other half goes out at
/// once. Any other drive gets all of them, which it may need to cover its latency.
class Backlog {
 public:
  /// Nothing is held back from a drive with no more than this in flight, in that direction.
  static constexpr std::uint64_t least_in_flight = 2_MiB;

  struct Lane;
  struct Entry : Request {
    Lane* lane = nullptr;
    std::size_t bytes_counted = 0;
  };

  /// Drives and directions are kept apart, so that a slow one holds up no other.
  struct Lane {
    std::deque<Entry*> waiting;
    std::uint64_t bytes_waiting = 0;
    std::uint64_t bytes_in_flight = 0;
    BurstMeter bursts;
  };

  explicit Backlog(std::size_t depth) : vacancies_(depth) {}

  void add(Entry& entry);
  /// Appends the requests to submit now.
  void take(std::vector<Request*>& batch);
  /// The backend has given `entry` back.
  void land(const Entry& entry, BurstMeter::Time now);

  bool is_full() const { return vacancies_ == 0; }
  /// Whether one has at least this much waiting or in flight.
  bool has_bursty_lane(Direction direction, std::uint64_t least_queued = 0) const;

 private:
  std::map<std::pair<std::uint64_t, Direction>, Lane> lanes_;
  std::size_t vacancies_;
};

}  // namespace swapline::aio
