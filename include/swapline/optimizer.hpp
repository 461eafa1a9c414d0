#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "swapline/rules.hpp"
#include "swapline/store.hpp"
#include "swapline/swap_info.hpp"

namespace swapline {

/// Dynamic loss scaling, as torch's GradScaler does it.
struct LossScaling {
  double initial = 65536;
  double growth = 2;
  double backoff = 0.5;
  std::uint64_t growth_interval = 2000;
};

/// This process's place in a job whose ranks each train a shard. Constructing a durable swapper,
/// resuming, rolling back, and taking or deleting a checkpoint are then collective, and resuming
/// finds the newest checkpoint that every rank has. Each rank's store is the subdirectory rank-N of
/// each path.
struct Ranks {
  unsigned rank;
  unsigned count;
  /// Given this rank's message, returns every rank's, in order.
  std::function<std::vector<std::string>(const std::string&)> all_gather;
};

enum class StateKind {
  exact,
  /// Lossy, and a quarter of the size: 8-bit moments, and 8 more bits for each bf16 weight in place
  /// of its master. It takes a built-in rule. f16 and f8_e4m3 weights keep exact state.
  compact,
};

struct SwapperOptions {
  std::vector<std::filesystem::path> paths;  // One directory for each drive, in any order.
  std::uint64_t memory = default_memory;     // What transfers do not need caches state.
  /// If false, the state lives in a private subdirectory of each path, removed on close.
  bool durable = false;
  Retention keep{};
  std::optional<LossScaling> loss_scaling{};
  std::optional<Ranks> ranks{};
  IoOptions io{};

  // Neither of these changes any result, and 0 chooses well.
  std::uint64_t tile_elements = 0;  // A multiple of 1024.
  unsigned log_length = 0;          // Steps from one snapshot of a tile to the next, up to 16.

  StateKind state = StateKind::exact;  // Resuming converts a checkpoint of the other kind.
};

/// Says that a rank's weights are consecutive elements of a larger parameter.
struct SliceOf {
  Shape whole_shape;
  std::uint64_t first = 0;
};

struct ParameterOptions {
  std::size_t group = 0;
  /// f32, bf16 or f16. By default the weights' own type, or bf16 for f8_e4m3 weights.
  std::optional<DType> gradient_type{};
  float scale = 1;  // Only for f8_e4m3 weights.
  /// Lets the job continue on another number of ranks, and be exported whole.
  std::optional<SliceOf> slice{};
};

/// One parameter of a flat partition, or a rank's slice of one.
struct FlatMember {
  TensorView weights;  // If its `data` is null, the weights live in the store, as with `declare`.
  std::optional<SwapId> id{};
  std::optional<Shape> whole_shape{};  // For a slice, with the index of its `first` element.
  std::uint64_t first = 0;
  std::optional<DType> gradient_type{};
  float scale = 1;
};

struct StepOptions {
  std::optional<double> max_grad_norm{};
  /// What the loss was multiplied by, if the caller scales it rather than `loss_scaling`.
  double loss_scale = 1;
  /// False saves a pass over the gradients, unless clipping or loss scaling needs it. As in torch,
  /// a gradient that is not finite then spoils the state. `grad_norm` is NaN.
  bool check_gradients = true;
  /// Given this rank's sum of squared gradients, returns the sum over all ranks.
  std::function<double(double)> sum_over_ranks{};
  /// Replaces each value with the greatest on any rank, so that the slices of an f8_e4m3 parameter
  /// keep one scale. Every rank must have registered the same such parameters, in the same order.
  std::function<void(std::span<float>)> greatest_over_ranks{};
  /// Returns once the norm is known, and updates in the background. Until `wait_for` or `wait` has
  /// returned for a parameter, leave its weights and its lent gradient alone.
  bool overlap = false;
};

struct StepResult {
  bool applied = false;         // False if a gradient was not finite; then nothing has changed.
  double grad_norm = 0;         // Unscaled, and before clipping.
  std::string non_finite_id{};  // The first such parameter on this rank.
};

struct Resumed {
  CheckpointInfo checkpoint;
  std::string extra;  // This rank's, or rank 0's for a rank that is new.
  unsigned saved_ranks = 1;
};

/// Host fp32 memory for one state field of a parameter or a partition, from element `first`.
struct StateItem {
  SwapId id;
  std::string field;
  std::span<float> values;
  std::uint64_t first = 0;
};

/// An element-wise optimizer whose state lives on disk. One thread at a time may call it.
///
/// The results are those of the same rule run in RAM, bit for bit. Bad input is refused before
/// anything changes. After an update or a sync has failed, every call throws that first error, and
/// the last checkpoint stays whole.
class OptimizerSwapper {
 public:
  /// `rule` is that of group 0.
  OptimizerSwapper(const SwapperOptions& options, Rule rule);
  OptimizerSwapper(OptimizerSwapper&&) noexcept = default;
  OptimizerSwapper& operator=(OptimizerSwapper&&) noexcept = default;

  std::size_t add_group(Rule rule);
  /// A group's hyperparameters, to be changed between steps: `rule<AdamW>().lr = 3e-4`.
  template <class R>
  R& rule(std::size_t group = 0) {
    return rule_of(group).as<R>();
  }
  Rule& rule_of(std::size_t group);

  /// Registers weights, which the caller keeps alive and each step rewrites. Changes that the
  /// caller makes to them win. The same memory under a second ID is one tied parameter.
  SwapId add(const SwapId& id, const TensorView& weights, const ParameterOptions& options = {});
  SwapId add(const TensorView& weights, const ParameterOptions& options = {});
  /// Registers a parameter whose weights live in the store. They start as zeros.
  SwapId declare(const SwapId& id, DType dtype, const Shape& shape,
                 const ParameterOptions& options = {});
  /// The ID stands for all of the members, end to end, wherever an ID is taken.
  SwapId add_flat_partition(std::size_t group, std::span<const FlatMember> members,
                            unsigned rank = 0);

  /// Says that the caller's weights now lie elsewhere, on any device, with the same type and count.
  void move_weights(const SwapId& id, const TensorView& weights);

  /// Call it once all is registered. If the store has a checkpoint, this checks the layout against
  /// it and restores everything, weights included; until then such a store takes no other call.
  /// A checkpoint of another number of ranks is shared out anew, if every rank can see all of it.
  std::optional<Resumed> resume();
  bool awaits_resume() const;

  /// Lends a whole gradient, of the parameter's gradient type, until the next step has ended.
  void set_gradient(const SwapId& id, const ConstTensorView& gradient);
  /// Adds a gradient, or a piece of one from element `first`, to a sum that the swapper keeps: in
  /// memory if there is room, else on disk. The caller's memory is free when this returns.
  void accumulate_gradient(const SwapId& id, const ConstTensorView& gradient,
                           std::uint64_t first = 0);
  void clear_gradients();

  /// Updates the parameters that have a gradient, leaves the others untouched, and clears the
  /// gradients. If it is refused, or finds the disk full, nothing has changed and they stay.
  StepResult step(const StepOptions& options = {});
  /// After a step with `overlap`, waits for one parameter or partition, which jumps the queue. The
  /// next step updates in the order of these calls. `read_weights` waits likewise. Calls that
  /// need no state (`stats`, `steps_done`, `loss_scale`, `scale`, `rule`) and `checkpoint` do not
  /// wait, and the others call `wait`.
  void wait_for(const SwapId& id);
  void wait();
  /// Starts to update a parameter whose gradient is final, before `step`, which must follow with no
  /// clipping or loss scale. Nothing can veto such a step, so a gradient that is not finite ends
  /// the run with an error.
  void start_update(const SwapId& id);
  /// Starts to read this state into what is left of the memory budget, where it then stays.
  void prefetch_state(const SwapId& id);

  std::uint64_t steps_done() const;
  double loss_scale() const;  // What to multiply the next loss by; 1 without `loss_scaling`.

  /// Saves the state and the weights as they are now, but no pending gradient. It becomes durable
  /// in the background, while training goes on.
  Transfer checkpoint(const CheckpointOptions& options = {});
  std::vector<CheckpointInfo> checkpoints() const;  // Oldest first.
  /// Like `resume`, at any time, from a given checkpoint. Deletes those after it. If it is damaged,
  /// nothing changes.
  Resumed roll_back(const CheckpointId& checkpoint);
  /// Refuses the only one, and the newest if the one before it is damaged.
  void delete_checkpoint(const CheckpointId& checkpoint);

  /// For weights that live in the store. `initialize` asks `fill` for a few MiB at a time.
  void initialize(const SwapId& id,
                  const std::function<void(std::uint64_t first, const TensorView& piece)>& fill);
  void write_weights(const SwapId& id, const ConstTensorView& values, std::uint64_t first = 0);
  Transfer read_weights(const SwapId& id, const TensorView& out, std::uint64_t first = 0);

  /// For moving state in and out. Tiles are visited once for each call, so batch small parameters.
  void read_state(std::span<const StateItem> items);
  void write_state(std::span<const StateItem> items);
  void set_steps(const SwapId& id, std::uint64_t steps);
  void set_steps_done(std::uint64_t steps);
  /// Goes with new f8_e4m3 weights from outside. Steps may change the scale too.
  void set_scale(const SwapId& id, float scale);
  float scale(const SwapId& id) const;

  /// Whole tensors, for optimizers such as Muon, in the same budget and the same checkpoints.
  Tensors& tensors();

  SwapInfo info(const SwapId& id) const;
  Stats stats() const;
  IoReport report() const;
  std::vector<std::filesystem::path> directories() const;  // A scratch store's own, for inspection.

  /// Waits for the last checkpoint and lets go of the files. It takes no checkpoint. Destruction
  /// does the same, but cannot report an error.
  void close();

 private:
  class Impl;
  Impl& opened() const;

  std::shared_ptr<Impl> impl_;
};

}  // namespace swapline
