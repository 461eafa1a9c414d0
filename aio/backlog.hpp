#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "aio/backends/backend.hpp"

namespace swapline::aio {

/// The requests that wait for the backend, and the choice of which go next.
///
/// A drive is given about half of the bytes that are queued for it. Many drives, virtual ones above
/// all, report completions in bursts. If all buffers were in one burst, the drive would then stand
/// idle while they are checked, copied and refilled; this way the other half goes out at once.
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
  };

  explicit Backlog(std::size_t depth) : vacancies_(depth) {}

  void add(Entry& entry);
  /// Appends the requests to submit now.
  void take(std::vector<Request*>& batch);
  /// The backend has given `entry` back.
  void land(const Entry& entry);

  bool is_full() const { return vacancies_ == 0; }

 private:
  std::map<std::pair<std::uint64_t, Direction>, Lane> lanes_;
  std::size_t vacancies_;
};

}  // namespace swapline::aio
