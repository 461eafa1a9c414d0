#pragma once

#include <algorithm>
#include <numeric>

#include "kernels.hpp"
#include "model.hpp"

namespace train_lm {

struct Operand {
  kernels::Matrix matrix;
  bool transposed;

  std::size_t columns() const { return transposed ? matrix.rows : matrix.columns; }
};

/// The model's passes, in fp32, on the processor for which `Math` allocates and computes.
template <class Math>
class Network final : public Model {
 public:
  template <class... Args>
  explicit Network(Dimensions given, Args... args) : Model(given), math_(args...) {}

  swapline::Place place() const override { return math_.place(); }

  void set_batch(std::span<const Example> share, std::size_t total,
                 swapline::ActivationOffload* checkpoints) override {
    rows_ = share.size();
    total_ = total;
    checkpoints_ = checkpoints;
    saved_.clear();
    math_.copy(sized<Example>(batch_, rows_), share.data(), share.size_bytes());
  }

  double loss() override {
    std::vector<float> losses(rows_);
    math_.copy(losses.data(), losses_.memory.get(), rows_ * sizeof(float));
    return std::accumulate(losses.begin(), losses.end(), 0.0);
  }

 private:
  using Matrix = kernels::Matrix;

  struct Array {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
  };

  void embed(Weights weights) override {
    kernels::embed(math_, batch(), widened(weights[0]), stream());
  }

  void embed_backward(Gradients gradients) override {
    const Matrix table = scratch(gradients[0].shape);
    kernels::clear(math_, table);
    kernels::embed_backward(math_, batch(), stream(), table);
    math_.narrow(table.data, gradients[0]);
  }

  void block(Weights weights) override {
    if (checkpoints_ != nullptr) saved_.push_back(checkpoints_->save(view_of(stream())));
    const Matrix hidden = expand(stream(), widened(weights[0]));
    linear(hidden, widened(weights[1]), stream(), 1);
  }

  void block_backward(Weights weights, Gradients gradients) override {
    const Matrix input = rows_of(incoming_, dimensions.width);
    checkpoints_->load(saved_.back(), view_of(input)).wait();
    saved_.pop_back();
    const Matrix hidden = expand(input, widened(weights[0]));
    const Matrix hidden_gradient = rows_of(hidden_gradient_, dimensions.hidden);
    linear_backward(hidden, weights[1], stream(), hidden_gradient, gradients[1]);
    kernels::rectify(math_, hidden, hidden_gradient);
    normal_backward(weights[0], hidden_gradient, gradients[0]);
  }

  void head(Weights weights) override {
    const Matrix logits = rows_of(hidden_, vocabulary);
    linear(normalised(stream()), widened(weights[0]), logits, 0);
    kernels::cross_entropy(math_, batch(), logits, static_cast<float>(total_),
                           sized<float>(losses_, rows_));
  }

  void head_backward(Weights weights, Gradients gradients) override {
    kernels::clear(math_, stream());
    normal_backward(weights[0], rows_of(hidden_, vocabulary), gradients[0]);
  }

  Matrix normalised(Matrix input) {
    const Matrix normal = rows_of(normal_, dimensions.width);
    kernels::normalise(math_, input, normal, sized<float>(inverse_rms_, rows_));
    return normal;
  }

  Matrix expand(Matrix input, Matrix up) {
    const Matrix hidden = rows_of(hidden_, dimensions.hidden);
    linear(normalised(input), up, hidden, 0);
    kernels::rectify(math_, hidden, hidden);
    return hidden;
  }

  /// Back through a product with the last normalised input, and into the stream's gradient.
  void normal_backward(const swapline::ConstTensorView& weights, Matrix output_gradient,
                       const swapline::TensorView& weight_gradient) {
    const Matrix normal = rows_of(normal_, dimensions.width);
    const Matrix incoming = rows_of(incoming_, dimensions.width);
    linear_backward(normal, weights, output_gradient, incoming, weight_gradient);
    kernels::normalise_backward(math_, normal, sized<float>(inverse_rms_, rows_), incoming,
                                stream());
  }

  void linear(Matrix input, Matrix weights, Matrix output, float keep) {
    math_.multiply({input, false}, {weights, true}, output, keep);
  }

  void linear_backward(Matrix input, const swapline::ConstTensorView& weights,
                       Matrix output_gradient, Matrix input_gradient,
                       const swapline::TensorView& weight_gradient) {
    const Matrix wide = widened(weights);
    math_.multiply({output_gradient, false}, {wide, false}, input_gradient, 0);
    math_.multiply({output_gradient, true}, {input, false}, wide, 0);
    math_.narrow(wide.data, weight_gradient);
  }

  /// Valid until the next call.
  Matrix widened(const swapline::ConstTensorView& weights) {
    const Matrix wide = scratch(weights.shape);
    math_.widen(weights, wide.data);
    return wide;
  }

  template <class T>
  T* sized(Array& array, std::size_t count) {
    if (array.bytes < count * sizeof(T))
      array = {math_.allocate(count * sizeof(T)), count * sizeof(T)};
    return static_cast<T*>(array.memory.get());
  }

  Matrix scratch(const swapline::Shape& shape) {
    return {sized<float>(scratch_, shape[0] * shape[1]), shape[0], shape[1]};
  }
  Matrix rows_of(Array& array, std::size_t columns) {
    return {sized<float>(array, rows_ * columns), rows_, columns};
  }
  /// The residual stream in the forward pass, and its gradient in the backward pass.
  Matrix stream() { return rows_of(stream_, dimensions.width); }
  const Example* batch() { return sized<Example>(batch_, rows_); }
  swapline::TensorView view_of(Matrix matrix) const {
    return {matrix.data, swapline::DType::f32, {matrix.rows, matrix.columns}, place()};
  }

  Math math_;
  std::size_t rows_ = 0;
  std::size_t total_ = 0;
  swapline::ActivationOffload* checkpoints_ = nullptr;
  std::vector<swapline::SavedActivation> saved_;
  Array batch_;
  Array stream_;
  Array normal_;
  Array inverse_rms_;
  Array hidden_;
  Array hidden_gradient_;
  Array incoming_;
  Array losses_;
  Array scratch_;  // One weight matrix, or its gradient.
};

}  // namespace train_lm
