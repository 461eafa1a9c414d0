#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "swapline/checkpoint.hpp"
#include "swapline/swap_id.hpp"
#include "swapline/swap_info.hpp"

namespace swapline {

struct DriveSummary {
  std::filesystem::path directory;
  std::uint64_t file_bytes = 0;
  std::uint64_t used_bytes = 0;  // By the state that is shown.
};

struct StoreSummary {
  unsigned format_version = 0;
  CheckpointInfo manifest{};
  bool is_checkpoint = false;  // Otherwise it is a running writer's latest step.
  bool has_writer = false;     // If so, the writer may hold newer state in memory.
  std::uint64_t tiles = 0;
  std::uint64_t stale_tiles = 0;  // Cached by the writer, and older on disk than `manifest.step`.
  std::uint64_t lifetime_bytes_written = 0;
  std::uint64_t extra_bytes = 0;
  std::vector<std::string> rules{};  // One for each group.
  std::vector<DriveSummary> drives{};
};

/// Looks into a store without changing it, while a writer runs or not. It shows one moment, whose
/// data the writer keeps for as long as the reader lives. One thread at a time may call it.
class StoreReader {
 public:
  /// The first drive alone will do, if the others have not moved.
  explicit StoreReader(const std::vector<std::filesystem::path>& paths);

  StoreSummary summary() const;
  /// Parameters and flat partitions in the order of registration, then tensors by ID.
  std::vector<SwapInfo> list() const;
  SwapInfo info(const SwapId& id) const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace swapline
