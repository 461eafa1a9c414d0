#pragma once

#include <cstdint>
#include <optional>

#include "swapline/optimizer.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::optimizer {

/// Keeps the checkpoints of several ranks, each with a store of its own, in step.
///
/// Invariants:
/// - A checkpoint is known by its run's nonce and its place in that run, the same on every rank.
/// - A rank retires a checkpoint only once every rank has reported a later one durable, so there
///   is always one that all of them have.
/// - A new job begins with an empty checkpoint, so a rank that has none is known to have lost it.
class Agreement {
 public:
  /// Collective. Returns `store` to the newest checkpoint that all ranks have.
  Agreement(Ranks ranks, store::TensorStore& store);

  /// Collective. Call it before each checkpoint.
  void confirm_previous();
  Transfer checkpoint(store::Manifest manifest, const CheckpointOptions& options);

 private:
  std::vector<std::string> exchange(const std::string& own) const;
  std::optional<std::uint64_t> newest_common_checkpoint();

  Ranks ranks_;
  store::History& history_;
  std::uint64_t nonce_ = 0;
  std::uint64_t serial_ = 0;
  std::optional<std::uint64_t> previous_number_;
};

/// The directories of this rank's store. Throws if the paths hold a job of the other kind, with
/// ranks or without, which would otherwise look like a fresh start.
std::vector<std::filesystem::path> own_paths(const SwapperOptions& options);

}  // namespace swapline::optimizer
