#pragma once

#include <cstdint>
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
  Model(Dimensions dimensions, std::uint64_t seed);

  /// The callbacks refer to this object.
  std::vector<swapline::zero3::Layer> layers();

  void set_batch(std::vector<Example> batch) { batch_ = std::move(batch); }
  /// Mean cross-entropy of the last forward pass, in nats a byte.
  double loss() const { return loss_; }

 private:
  using Weights = std::span<const swapline::ConstTensorView>;
  using Gradients = std::span<const swapline::TensorView>;
  using Matrix = std::vector<float>;  // Row-major, with a row for each example.

  struct Normalised {
    Matrix values;
    std::vector<float> inverse_rms;
  };

  struct BlockActivations {
    Normalised input;
    Matrix hidden;
  };

  swapline::zero3::ParameterSpec matrix(std::string name, std::size_t rows, std::size_t columns,
                                        double deviation);

  void embed(Weights weights);
  void embed_backward(Gradients gradients);
  void block(std::size_t index, Weights weights);
  void block_backward(std::size_t index, Weights weights, Gradients gradients);
  void head(Weights weights);
  void head_backward(Weights weights, Gradients gradients);

  Normalised normalise() const;
  void normalise_backward(const Normalised& input, const Matrix& gradient);
  void linear(const Matrix& input, const swapline::ConstTensorView& weights, Matrix& output,
              float keep);
  Matrix linear_backward(const Matrix& input, const swapline::ConstTensorView& weights,
                         const Matrix& output_gradient,
                         const swapline::TensorView& weight_gradient);
  const float* widened(const swapline::ConstTensorView& weights);

  Dimensions dimensions_;
  std::uint64_t seed_;
  std::vector<Example> batch_;
  Matrix stream_;  // The residual stream in forward, and its gradient in backward.
  std::vector<BlockActivations> saved_;
  Normalised head_input_;
  Matrix logit_gradient_;
  std::vector<float> scratch_;  // One weight matrix, or its gradient, in fp32.
  double loss_ = 0;
};

}  // namespace train_lm
