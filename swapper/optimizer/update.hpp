#pragma once

#include <map>
#include <memory>
#include <vector>

#include "swapper/optimizer/workspace.hpp"

namespace swapline::optimizer {

/// One step's update of the tiles that have gradients. Constructing it plans the step and reserves
/// its disk space, and changes no value. If `run` fails, the weights may be half updated.
class Update {
 public:
  struct Settings {
    std::uint64_t step;
    float gradient_scale;
    /// Cached tiles also keep their logs on disk, which makes a checkpoint that is due soon cheap.
    bool write_through;
  };

  Update(Context& context, Cache& cache, const std::deque<Rule>& rules,
         const std::vector<Tile*>& tiles, Settings settings);

  void run();

  bool uses_disk() const { return uses_disk_; }
  std::uint64_t hits() const { return hits_; }
  std::uint64_t misses() const { return misses_; }

 private:
  using SharedScalars = std::shared_ptr<const RuleScalars>;

  enum class Output { none, log, snapshot };

  struct Plan {
    Tile* tile;
    Output output = Output::none;
    unsigned next_log_room = 0;  // If it ends in a snapshot.
    bool has_lent_gradient = false;
    bool needs_gradient_array = false;
    bool has_idle_segment = false;
    store::Reservation log{};
    store::Reservation snapshot{};  // Also beside a log entry, in case weights have been edited.
    store::Reservation weights{};
    std::vector<float> largest{};  // Of each segment, for f8_e4m3 weights.

    /// A gradient that was accumulated on disk is a log entry as it is.
    bool gradient_is_on_disk() const {
      return tile->gradient.extent && !tile->gradient.dirty && !has_lent_gradient;
    }
    bool reads_weights() const;
  };

  void compute_scalars();
  SharedScalars checked_scalars(const Parameter& parameter) const;
  Plan plan_for(Tile& tile);
  void reserve_space();
  aio::Task update(Plan& plan);
  aio::Task prepare_gradient(const Plan& plan, Workspace& space);
  bool compute(Plan& plan, Workspace& space) const;
  aio::Task save_state(Plan& plan, Workspace& space, bool adopted);
  void rescale();

  Context& context_;
  Cache& cache_;
  const std::deque<Rule>& rules_;
  Settings settings_;
  std::map<std::pair<std::size_t, std::uint64_t>, SharedScalars>
      distinct_scalars_;  // By group and step.
  const SharedScalars no_scalars_;
  std::vector<const SharedScalars*> scalars_;  // For each parameter.
  std::vector<Plan> plans_;
  bool uses_disk_ = false;
  std::uint64_t hits_ = 0;
  std::uint64_t misses_ = 0;
};

}  // namespace swapline::optimizer
