#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "swapline/activations.hpp"
#include "swapline/collectives.hpp"
#include "swapline/optimizer.hpp"

// A ZeRO-3 training driver. Link swapline::zero3.
namespace swapline::zero3 {

/// A parameter, declared without storage.
struct ParameterSpec {
  std::string name;
  Shape shape;
  /// Fills `values` with the first values of the elements from the flat index `first`. The result
  /// should not depend on how the parameter is cut into calls. Without it, they start as zeros.
  std::function<void(std::uint64_t first, std::span<float> values)> initialize{};
  /// The name of an earlier parameter of the same shape that this one is. The rest is then unused.
  std::string tied_to{};
  bool trainable = true;         // If not, its gradient's `data` is null.
  std::optional<DType> dtype{};  // By default the driver's. It may be f8_e4m3,
  float scale = 1;  // whose values stand for themselves times a scale that steps adjust.
};

/// The views, one for each parameter, are valid only during the call. The model keeps its own
/// activations, and `backward` writes every element of `gradients`. Callbacks run on the caller's
/// thread, and on a GPU they put their work into the stream of `DriverOptions::device`.
struct Layer {
  std::vector<ParameterSpec> parameters{};
  std::function<void(std::span<const ConstTensorView> weights)> forward{};
  std::function<void(std::span<const ConstTensorView> weights,
                     std::span<const TensorView> gradients)>
      backward{};
  std::size_t group = 0;

  // The rest are optional, and ranks may answer differently.
  /// Asked when the layer's turn comes. If false, this rank skips it in both passes.
  std::function<bool()> runs{};
  /// Asked after `backward`. If false, that parameter's gradient need not have been written.
  std::function<bool(std::size_t parameter)> has_gradient{};
  /// Given each parameter's scale before `forward` and before `backward`.
  std::function<void(std::span<const float> scales)> take_scales{};
};

enum class Placement { host, nvme, device };

struct DriverOptions {
  SwapperOptions swapper;
  DType dtype = DType::bf16;  // Of weights and gradients: bf16, f16 or f32.
  Placement weights = Placement::host;
  Placement state = Placement::nvme;  // On the host, it comes on top of `swapper.memory`.
  Place device{};                     // Where the layers run.
  std::shared_ptr<Collectives> ranks = single_rank();
  /// A safetensors file or folder to start from, unless there is a checkpoint to resume.
  std::filesystem::path initial_weights{};
  /// Hides the step behind the next forward pass, which changes no result.
  bool overlap = true;
  std::uint64_t bucket_bytes = 32_MiB;       // Gradients are reduced this much at a time.
  std::uint64_t activation_memory = 32_MiB;  // Taken at the first call of `activations`.
};

struct BackwardOptions {
  /// Updates each layer as soon as its gradient is final. The next call must be a `step` with no
  /// clipping or loss scale; see `OptimizerSwapper::start_update`.
  bool update = false;
};

/// Trains a list of layers. Each layer's parameters form a flat partition, of which each rank keeps
/// a slice. It is gathered just before use, while the one that followed it last time is fetched.
/// One thread at a time may call it, and with several ranks all of them make the same calls.
class Driver {
 public:
  /// Continues from the store's checkpoint if it has one, whatever number of ranks saved it, and
  /// otherwise initialises the layers. There is one rule for each group.
  Driver(const DriverOptions& options, const std::vector<Rule>& rules, std::vector<Layer> layers);
  Driver(Driver&&) noexcept;
  Driver& operator=(Driver&&) noexcept;
  ~Driver();

  const std::optional<Resumed>& resumed() const;

  void forward();
  /// Runs the layers of the last forward pass in reverse. Gradients add up, over the ranks and
  /// until the next step, so divide the loss by the size of the whole batch.
  void backward(const BackwardOptions& options = {});
  /// Clipping and the overflow check cover all ranks.
  StepResult step(const StepOptions& options = {});
  Transfer checkpoint(const CheckpointOptions& options = {});

  /// Rank 0 writes the whole weights as safetensors, a layer at a time.
  void export_weights(const std::filesystem::path& out, std::uint64_t shard_size = 5'000'000'000);

  /// For hyperparameters, statistics and the list of checkpoints.
  OptimizerSwapper& swapper();
  /// For a model's activation checkpoints, on the swapper's drives.
  ActivationOffload& activations();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace swapline::zero3
