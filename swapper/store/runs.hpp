#pragma once

#include <span>
#include <tuple>
#include <vector>

#include "swapper/store/drives.hpp"

// Reads extents in the order in which they lie on disk.
namespace swapline::store {

/// Reading over a gap this small costs less than a request of its own.
inline constexpr std::uint64_t largest_gap = 32_KiB;

inline auto order_of(const Location& extent) {
  return std::tuple(extent.drive, extent.offset, extent.size, extent.checksum);
}

/// Sorts them, and keeps each once.
void put_in_order(std::vector<Location>& extents);

/// Neighbouring extents that one request reads.
struct Run {
  Drives* drives;
  std::span<const Location> extents;
  double position = 0;  // From 0 to 1, among the runs of its drive.

  std::uint64_t start() const { return round_down(extents.front().offset); }
  std::uint64_t size() const { return round_up(extents.back().end()) - start(); }
  /// Into aligned memory of `size` bytes. It checks no checksum.
  aio::Task read(std::byte* memory) const;
};

/// `extents` are in order, and outlive the runs.
void add_runs(std::vector<Run>& runs, Drives& drives, std::span<const Location> extents,
              std::uint64_t longest);

/// Orders runs, which `add_runs` has left drive by drive, so that all drives are read at once.
void interleave(std::vector<Run>& runs);

/// Reads all that `manifest` names, and throws if any of it is damaged.
void require_whole(aio::Engine& engine, Drives& drives, const Manifest& manifest);

}  // namespace swapline::store
