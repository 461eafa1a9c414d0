#pragma once

#include <exception>
#include <limits>
#include <optional>

#include "swapper/optimizer/agreement.hpp"
#include "swapper/optimizer/gradients.hpp"
#include "swapper/optimizer/registry.hpp"
#include "swapper/optimizer/section.hpp"

namespace swapline::optimizer {

/// The course of a run: steps, checkpoints and resumption, and the failure that ends it.
class Trainer {
 public:
  Trainer(const SwapperOptions& options, Rule rule);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Throws if the run has failed. `require_ready` also does while a checkpoint awaits `resume`.
  void require_sound();
  void require_ready();

  /// Runs an action that cannot be undone halfway. If it throws, the run has failed.
  template <class Action>
  void irreversibly(Action&& action) {
    try {
      action();
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  StepResult step(const StepOptions& options);
  Transfer checkpoint(const CheckpointOptions& options);
  std::optional<Resumed> resume();
  Resumed roll_back(const CheckpointId& checkpoint);

  bool awaits_resume() const { return awaits_resume_; }
  double loss_scale() const { return loss_scale_ ? loss_scale_->value : 1; }
  Stats stats() const;

  Context context;
  Cache cache;
  Registry registry;
  Gradients gradients;
  std::uint64_t steps_done = 0;

 private:
  static constexpr std::uint64_t never = std::numeric_limits<std::uint64_t>::max();

  void apply(const std::vector<Tile*>& tiles, float gradient_scale);
  void adjust_loss_scale(bool overflowed);
  store::Manifest manifest();
  SavedState checked_section(const store::Manifest& manifest) const;
  Resumed restore(const store::Manifest& manifest, SavedState saved);
  std::vector<Tile*> all_tiles();

  std::optional<LossScaling> loss_scaling_;
  std::optional<LossScale> loss_scale_;
  std::optional<Agreement> agreement_;
  bool awaits_resume_ = false;
  std::exception_ptr failure_;
  std::uint64_t steps_this_run_ = 0;
  std::uint64_t last_checkpoint_ = never;  // In steps of this run.
  std::uint64_t checkpoint_interval_ = never;
  Stats own_stats_;
};

}  // namespace swapline::optimizer
