#pragma once

#include <exception>
#include <limits>
#include <optional>

#include "swapper/optimizer/agreement.hpp"
#include "swapper/optimizer/gradients.hpp"
#include "swapper/optimizer/registry.hpp"
#include "swapper/optimizer/section.hpp"
#include "swapper/optimizer/update.hpp"

namespace swapline::optimizer {

/// The course of a run: steps, checkpoints and resumption, and the failure that ends it. Its steps
/// are in trainer.cpp, and its checkpoints in recovery.cpp.
class Trainer {
 public:
  Trainer(const SwapperOptions& options, Rule rule);
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Throws if the run has failed. `require_ready` also does while a checkpoint awaits `resume`.
  void require_sound();
  void require_ready();
  /// Waits for what a step or a checkpoint has left to the background, and throws nothing.
  void settle();
  /// They read the layout, so they must end before it grows.
  void end_prefetches();
  /// Throws between `start_update` and the step that follows it.
  void require_no_open_step() const;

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

  void start_update(ParameterRange range);
  StepResult step(const StepOptions& options);
  void wait_for(ParameterRange range);
  void prefetch_state(ParameterRange range);

  Transfer checkpoint(const CheckpointOptions& options);
  std::optional<Resumed> resume();
  Resumed roll_back(const CheckpointId& checkpoint);
  void delete_checkpoint(const CheckpointId& checkpoint);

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

  enum class Background { idle, update, checkpoint };

  std::shared_ptr<Update> new_update(float gradient_scale, bool measures);
  void apply(std::vector<Tile*> tiles, float gradient_scale, const StepOptions& options);
  StepResult end_open_step(std::vector<Tile*> tiles, const StepOptions& options);
  void conclude(const std::shared_ptr<Update>& update, const StepOptions& options);
  void publish_step(const Update& update);
  void adjust_loss_scale(bool overflowed);
  void describe_run(store::Manifest& manifest) const;

  void save_callers_weights();
  void write_checkpoint(store::Manifest manifest, const CheckpointOptions& options,
                        const std::shared_ptr<aio::Operation>& operation);
  Resumed restore(const store::Manifest& manifest);
  Resumed share_out(const CheckpointKey& key);
  Resumed take_up(const store::Manifest& manifest, const std::optional<LossScale>& loss_scale,
                  const std::function<void()>& load);
  std::vector<Tile*> all_tiles();

  std::optional<LossScaling> loss_scaling_;
  std::optional<LossScale> loss_scale_;
  std::optional<Agreement> agreement_;
  bool awaits_resume_ = false;
  bool is_prefetching_ = false;
  std::exception_ptr failure_;
  std::shared_ptr<Update> open_update_;  // From `start_update` until the step.
  Background background_ = Background::idle;
  std::uint64_t next_turn_ = 0;
  std::uint64_t steps_this_run_ = 0;
  std::uint64_t last_checkpoint_ = never;  // In steps of this run.
  std::uint64_t checkpoint_interval_ = never;
  std::uint64_t hits_ = 0;
  std::uint64_t misses_ = 0;
  std::atomic<double> stall_seconds_ = 0;
};

}  // namespace swapline::optimizer
