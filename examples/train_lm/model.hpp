#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "swapline/zero3.hpp"
#include "text.hpp"

namespace train_lm {

struct Dimensions {
  std::size_t width;
  std::size_t hidden;
  std::size_t blocks;

  /// A model of about this many parameters.
  static Dimensions for_parameters(std::uint64_t count);
  std::uint64_t parameters() const;
};

/// Predicts the next byte: an embedding for each position of the context, summed; residual blocks
/// x + down(relu(up(norm(x)))); and a linear head on norm(x). It owns activations, but no weights.
class Model {
 public:
  virtual ~Model() = default;

  /// The callbacks refer to this object.
  std::vector<swapline::zero3::Layer> layers(std::uint64_t seed);

  virtual swapline::Place place() const = 0;
  /// This rank's share of a batch of `total`. Each block keeps only its input, in `checkpoints`,
  /// and computes the rest again in the backward pass. Without them, there can be no such pass.
  virtual void set_batch(std::span<const Example> share, std::size_t total,
                         swapline::ActivationOffload* checkpoints) = 0;
  /// This rank's share of the mean cross-entropy of the last forward pass, in nats a byte.
  virtual double loss() = 0;

 protected:
  using Weights = std::span<const swapline::ConstTensorView>;
  using Gradients = std::span<const swapline::TensorView>;

  explicit Model(Dimensions given) : dimensions(given) {}

  virtual void embed(Weights weights) = 0;
  virtual void embed_backward(Gradients gradients) = 0;
  virtual void block(Weights weights) = 0;
  virtual void block_backward(Weights weights, Gradients gradients) = 0;
  virtual void head(Weights weights) = 0;
  virtual void head_backward(Weights weights, Gradients gradients) = 0;

  const Dimensions dimensions;
};

std::unique_ptr<Model> host_model(Dimensions dimensions);
/// Ranks on one machine take its GPUs in turn.
std::unique_ptr<Model> cuda_model(Dimensions dimensions, unsigned local_rank);

}  // namespace train_lm
