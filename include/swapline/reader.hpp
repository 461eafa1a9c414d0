#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "swapline/checkpoint.hpp"
#include "swapline/io.hpp"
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
  std::vector<std::string> rules{};    // One for each group.
  std::vector<DriveSummary> drives{};  // Of each rank in turn.
  unsigned ranks = 1;                  // That saved it, even if only one rank's store was opened.
};

struct ReaderOptions {
  /// By default a running writer's latest step, or else the checkpoint that resuming would use. In
  /// a job of several ranks, a number is rank 0's.
  std::optional<CheckpointId> checkpoint{};
  std::uint64_t memory = 16_MiB;
  IoOptions io{};
};

/// The field that holds a parameter's weights or a tensor's values, in their own type.
inline constexpr std::string_view weights_field = "weights";

/// Host memory for part of one field, from the element `first`. State fields are fp32.
struct FieldRead {
  SwapId id;
  std::string field;
  TensorView out;
  std::uint64_t first = 0;
};

/// Looks into a store without changing it, while a writer runs or not. It shows one moment, whose
/// data the writer keeps for as long as the reader lives. One thread at a time may call it.
class StoreReader {
 public:
  /// The first drive alone will do, if the others have not moved. Given the folder of a job of
  /// several ranks, it shows a checkpoint of all of them, with slices joined into whole parameters.
  explicit StoreReader(const std::vector<std::filesystem::path>& paths,
                       const ReaderOptions& options = {});

  StoreSummary summary() const;
  /// Parameters and flat partitions in the order of registration, then tensors by ID.
  std::vector<SwapInfo> list() const;
  SwapInfo info(const SwapId& id) const;
  bool contains(const SwapId& id) const;

  /// The fields that `read` can give. A running writer may have weights in its memory alone.
  std::vector<std::string> fields(const SwapId& id) const;
  /// Whether the writer's cache held newer values than those that `read` gives.
  bool is_stale(const SwapId& id) const;
  /// Current values, with the log replayed. Each call visits a tile once, so batch what is small.
  void read(std::span<const FieldRead> items) const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace swapline
