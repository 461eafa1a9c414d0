#pragma once

#include <filesystem>
#include <vector>

#include "swapper/store/manifest.hpp"

// Where the ranks of a job keep their stores, and how their checkpoints are told apart.
namespace swapline::optimizer {

using Paths = std::vector<std::filesystem::path>;

/// The same for one checkpoint on every rank.
struct CheckpointKey {
  std::uint64_t nonce = 0;
  std::uint64_t serial = 0;  // 0 for the empty checkpoint with which a rank's store begins.
  std::uint64_t rank_count = 0;

  bool operator==(const CheckpointKey&) const = default;
};

/// Throws if the manifest is another rank's. One that a lone process wrote is rank 0's, of 1.
CheckpointKey key_of(const store::Manifest& manifest, unsigned rank);
unsigned rank_count_of(const store::Manifest& manifest);
unsigned owner_of(const store::Manifest& manifest);
void add_key(store::Manifest& manifest, const CheckpointKey& key, unsigned rank);

bool holds_store(const Paths& paths);
std::string rank_directory(unsigned rank);
/// The subdirectories rank-N, or `job` itself for rank 0 of a job that began as a lone process.
Paths paths_of_rank(const Paths& job, unsigned rank);
/// Whether there are stores in subdirectories.
bool has_ranks(const Paths& job);

}  // namespace swapline::optimizer
