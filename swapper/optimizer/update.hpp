#pragma once

#include <chrono>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "swapper/optimizer/workspace.hpp"

namespace swapline::optimizer {

/// One step's update of the tiles that have gradients. Once tiles have been added it runs by
/// itself, and must live until the schedule has none left. If it fails, the weights may be half
/// updated.
class Update {
 public:
  struct Settings {
    std::uint64_t step;
    float gradient_scale;
    /// Cached tiles also keep their logs on disk, which makes a checkpoint that is due soon cheap.
    bool write_through;
    bool measures;  // Nobody has looked at the gradients yet.
  };

  Update(Context& context, Cache& cache, std::deque<Rule> rules, Settings settings);

  /// Plans these tiles, reserves their disk space, and starts them. If it throws, no value has
  /// changed. With `in_order`, the cache goes to the first ones.
  void add(const std::vector<Tile*>& tiles, bool in_order);
  void finish(const std::function<void(std::span<float>)>& greatest_over_ranks);

  /// Throws if `rules` would have updated the tiles so far in another way.
  void require_same_scalars(const std::deque<Rule>& rules) const;
  bool may_rescale() const { return may_rescale_; }
  const GradientNorm& norm() const { return norm_; }  // Once finished, if it measures.
  double stall_seconds() const { return stall_seconds_; }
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
    GradientNorm norm{};

    /// A gradient that was accumulated on disk is a log entry as it is.
    bool gradient_is_on_disk() const {
      return tile->gradient.extent && !tile->gradient.dirty && !has_lent_gradient;
    }
    bool reads_weights() const;
  };

  void compute_scalars(const std::vector<Tile*>& tiles);
  SharedScalars checked_scalars(const Parameter& parameter) const;
  Plan plan_for(Tile& tile);
  void reserve_space(std::list<Plan>& plans);
  aio::Task update(Plan& plan);
  aio::Task prepare_gradient(const Plan& plan, Workspace& space);
  void measure_gradient(Plan& plan, const Workspace& space) const;
  bool compute(Plan& plan, Workspace& space) const;
  aio::Task save_state(Plan& plan, Workspace& space, bool adopted);
  void rescale(const std::function<void(std::span<float>)>& greatest_over_ranks);

  Context& context_;
  Cache& cache_;
  const std::deque<Rule> rules_;  // A copy, since the caller may change them meanwhile.
  Settings settings_;
  std::map<std::pair<std::size_t, std::uint64_t>, SharedScalars>
      distinct_scalars_;  // By group and step.
  const SharedScalars no_scalars_;
  std::vector<const SharedScalars*> scalars_;  // For each parameter.
  std::list<Plan> plans_;
  GradientNorm norm_;
  std::chrono::nanoseconds idle_at_start_;
  double stall_seconds_ = 0;
  bool may_rescale_ = false;
  bool uses_disk_ = false;
  std::uint64_t hits_ = 0;
  std::uint64_t misses_ = 0;
};

}  // namespace swapline::optimizer
