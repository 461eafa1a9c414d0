#pragma once

#include "swapline/inspect.hpp"
#include "swapper/store/drives.hpp"

// Reads extents in the order in which they lie on disk.
namespace swapline::inspect {

inline auto order_of(const store::Location& extent) {
  return std::tuple(extent.drive, extent.offset, extent.size, extent.checksum);
}

/// Sorts them, and keeps each once.
void put_in_order(std::vector<store::Location>& extents);

/// Neighbouring extents that one request reads.
struct Run {
  store::Drives* drives;
  std::span<const store::Location> extents;
  double position = 0;  // From 0 to 1, among the runs of its drive.

  std::uint64_t start() const { return round_down(extents.front().offset); }
  std::uint64_t size() const { return round_up(extents.back().end()) - start(); }
  /// Into aligned memory of `size` bytes. It checks no checksum.
  aio::Task read(std::byte* memory) const;
};

/// `extents` are in order, and outlive the runs.
void add_runs(std::vector<Run>& runs, store::Drives& drives,
              std::span<const store::Location> extents, std::uint64_t longest);

/// Calls `job` with staging for each run, on all drives at once, and reports progress meanwhile.
void for_each_run(aio::Engine& engine, std::vector<Run>& runs, const Settings& settings,
                  const std::function<aio::Task(const Run&, std::byte*)>& job);

}  // namespace swapline::inspect
