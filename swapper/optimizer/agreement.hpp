#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "swapline/optimizer.hpp"
#include "swapper/optimizer/job_folder.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::optimizer {

/// Keeps the checkpoints of several ranks, each with a store of its own, in step.
///
/// Invariants:
/// - A checkpoint is known by its run's nonce and its place in that run, the same on every rank.
/// - A rank retires a checkpoint only once every rank has reported a later one durable, so there
///   is always one that all of them have, even when the number of ranks changes.
/// - A rank's store begins with an empty checkpoint, so one that has none is known to be lost.
/// - The store of a rank that the job no longer has stays as long as a checkpoint needs it.
class Agreement {
 public:
  /// Collective. Returns `store` to the newest checkpoint that all of its ranks have.
  Agreement(Ranks ranks, Paths job, store::TensorStore& store);

  /// That checkpoint, if it was saved on another number of ranks.
  const std::optional<CheckpointKey>& to_share_out() const { return to_share_out_; }
  const Paths& job() const { return job_; }
  unsigned rank() const { return ranks_.rank; }

  // These three are collective.
  std::vector<std::string> exchange(const std::string& own) const;

  void together(const std::function<void()>& action) const;
  /// Call it before each checkpoint.
  void confirm_previous();

  void add_key_to(store::Manifest& manifest);

 private:
  using Keys = std::vector<CheckpointKey>;

  std::vector<Keys> gather_keys();
  Keys keys_of_departed(unsigned rank);
  void return_to(const Keys& kept, store::TensorStore& store);

  void remove_departed();

  Ranks ranks_;
  Paths job_;
  aio::Engine& engine_;
  store::History& history_;
  std::uint64_t nonce_ = 0;
  std::uint64_t serial_ = 0;
  std::optional<std::uint64_t> previous_number_;
  std::map<std::uint64_t, CheckpointKey> inherited_;  // From earlier runs, by number.
  std::optional<CheckpointKey> to_share_out_;
  Paths departed_progress_;  // The manifests of departed ranks, but for their starts.
  unsigned stores_ = 0;      // In the job's folder, those of departed ranks included.
};

/// The ranks that take part in checkpoints: none for a lone process whose job has never had more.
std::optional<Ranks> agreeing_ranks(const SwapperOptions& options);
/// The directories of this process's store.
Paths own_paths(const SwapperOptions& options);

}  // namespace swapline::optimizer
