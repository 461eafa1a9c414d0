#pragma once

#include <cstdint>

namespace swapline {

/// Counters since the object was opened. Traffic is what the kernel was handed, manifests included.
struct Stats {
  std::uint64_t bytes_read = 0;
  std::uint64_t bytes_written = 0;
  std::uint64_t lifetime_bytes_written = 0;  // Over every run on this store, for drive wear.
  double stall_seconds = 0;        // Time within optimizer steps that workers had nothing to do.
  std::uint64_t cache_hits = 0;    // Tile updates and reads that were served from memory.
  std::uint64_t cache_misses = 0;  // Those that were read from disk.
  std::uint64_t memory_in_use = 0;
  std::uint64_t memory_budget = 0;
  std::uint64_t disk_in_use = 0;
  std::uint64_t disk_reserved = 0;  // The size of the data files.
};

}  // namespace swapline
