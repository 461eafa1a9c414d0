#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "aio/engine.hpp"
#include "swapper/safetensors/header.hpp"

namespace swapline::safetensors {

/// A hidden, locked folder for the drafts of a checkpoint's files, and their way into place.
///
/// Whenever the process dies, the destination holds the earlier checkpoint or the new one, and
/// never a mixture. The next writer clears away a dead one's drafts.
class Publisher {
 public:
  /// `out` is as for `SafetensorsWriter`.
  Publisher(aio::Engine& engine, const std::filesystem::path& out);
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;
  ~Publisher() { tidy_up(); }

  bool is_one_file() const { return one_file_.has_value(); }
  std::string file_name(std::size_t shard, std::size_t shard_count) const;
  std::filesystem::path draft(const std::string& name) const { return drafts_ / name; }

  /// The drafts of `files` have been synced. `shard_of` and `total_size` are for the index.
  void publish(const std::vector<std::string>& files, const TextMap& shard_of,
               std::uint64_t total_size);

 private:
  void claim_drafts();
  void publish_index(const TextMap& shard_of, std::uint64_t total_size);
  void bridge(const std::vector<std::string>& files, TextMap shard_of, std::uint64_t total_size);
  void remove_stale(const std::vector<std::string>& files);
  void tidy_up();

  aio::Engine& engine_;
  std::optional<std::string> one_file_;
  std::filesystem::path folder_;
  std::filesystem::path drafts_;
  std::vector<std::filesystem::path> created_;  // Folders that did not exist, innermost first.
  std::optional<aio::File> lock_;
};

}  // namespace swapline::safetensors
