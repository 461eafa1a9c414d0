#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "swapline/optimizer.hpp"

// A ZeRO-3 training driver, on one rank. Link swapline::zero3.
namespace swapline::zero3 {

/// A parameter, declared without storage.
struct ParameterSpec {
  std::string name;
  Shape shape;
  /// Fills `values` with the first values of the elements from the flat index `first`. The result
  /// should not depend on how the parameter is cut into calls. Without it, they start as zeros.
  std::function<void(std::uint64_t first, std::span<float> values)> initialize{};
};

/// The views, one for each parameter, are valid only during the call. The model keeps its own
/// activations, and `backward` writes every element of `gradients`.
struct Layer {
  std::vector<ParameterSpec> parameters{};
  std::function<void(std::span<const ConstTensorView> weights)> forward{};
  std::function<void(std::span<const ConstTensorView> weights,
                     std::span<const TensorView> gradients)>
      backward{};
  std::size_t group = 0;
};

enum class Placement { host, nvme };

struct DriverOptions {
  SwapperOptions swapper;
  DType dtype = DType::bf16;  // Of weights and gradients: bf16, f16 or f32.
  Placement weights = Placement::host;
};

/// Trains a list of layers. Each layer's parameters form one flat partition, which is gathered just
/// before use, while the next is fetched. One thread at a time may call it.
class Driver {
 public:
  /// Continues from the store's checkpoint if it has one, and otherwise initialises the layers.
  /// There is one rule for each group.
  Driver(const DriverOptions& options, const std::vector<Rule>& rules, std::vector<Layer> layers);
  Driver(Driver&&) noexcept;
  Driver& operator=(Driver&&) noexcept;
  ~Driver();

  const std::optional<Resumed>& resumed() const;

  void forward();
  /// Runs the layers in reverse. Gradients add up until the next step.
  void backward();
  StepResult step(const StepOptions& options = {});
  Transfer checkpoint(const CheckpointOptions& options = {});

  /// For hyperparameters, statistics and the list of checkpoints.
  OptimizerSwapper& swapper();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace swapline::zero3
