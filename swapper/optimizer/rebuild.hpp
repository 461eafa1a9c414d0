#pragma once

#include "swapper/optimizer/cache.hpp"
#include "swapper/optimizer/saved_job.hpp"

namespace swapline::optimizer {

/// Fills the registered parameters from a checkpoint whose tiles cannot be taken over, because it
/// has another number of ranks or another kind of state. Constructing it checks the checkpoint and
/// changes nothing, and neither does `run` change the checkpoint.
class Rebuild {
 public:
  /// From this store's own checkpoint, whose layout has been found to be the same.
  Rebuild(Context& context, Cache& cache, std::uint64_t checkpoint);
  /// From all stores of a job. `layouts` are those of the ranks that it now has.
  Rebuild(Context& context, Cache& cache, const Paths& job, const CheckpointKey& key,
          const std::vector<const Layout*>& layouts, unsigned rank);

  void run();

  const SavedStore& saved_rank(unsigned rank) const {
    return saved_.ranks[rank < saved_.ranks.size() ? rank : 0];
  }

 private:
  /// Where a parameter is found in the checkpoint.
  struct Source {
    std::string id;
    std::uint64_t first;
  };

  void require_same_wholes(const std::vector<const Layout*>& layouts,
                           const std::vector<std::vector<std::string>>& names) const;
  void adopt_groups();
  void copy(const std::vector<Tile*>& tiles);

  Context& context_;
  Cache& cache_;
  SavedJob saved_;
  std::vector<Source> sources_;
  std::vector<bool> has_state_;
};

}  // namespace swapline::optimizer
