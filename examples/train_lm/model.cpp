#include "model.hpp"

#include <cblas.h>
#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

namespace train_lm {
namespace {

using swapline::ConstTensorView;
using swapline::TensorView;

constexpr std::size_t rows_outside_blocks = (context_bytes + 1) * vocabulary;

/// SplitMix64: a random number for each index, so that any slice can be initialised alone.
std::uint64_t mix(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15U;
  value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9U;
  value = (value ^ (value >> 27U)) * 0x94D049BB133111EBU;
  return value ^ (value >> 31U);
}

struct Operand {
  const float* data;
  std::size_t stored_columns;
  CBLAS_TRANSPOSE transpose;
};

/// result = left * right + keep * result, of `rows` by `columns`, summing over `inner`.
void multiply(Operand left, Operand right, float* result, std::size_t rows, std::size_t columns,
              std::size_t inner, float keep) {
  const auto narrow = [](std::size_t size) { return static_cast<blasint>(size); };
  cblas_sgemm(CblasRowMajor, left.transpose, right.transpose, narrow(rows), narrow(columns),
              narrow(inner), 1, left.data, narrow(left.stored_columns), right.data,
              narrow(right.stored_columns), keep, result, narrow(columns));
}

}  // namespace

Dimensions Dimensions::for_parameters(std::uint64_t count) {
  constexpr std::uint64_t least = 50'000;
  constexpr std::uint64_t most = 1'000'000'000'000;
  if (count < least || count > most) {
    throw std::runtime_error(fmt::format("--params must be from 50K to 1T, not {}", count));
  }
  // Deep enough that one block, which is all that is ever widened, is a small part of the whole.
  const auto total = static_cast<double>(count);
  const auto blocks = static_cast<std::size_t>(std::max(1.0, std::cbrt(total) / 20));
  std::size_t width = 16;
  while (Dimensions{width + 16, 4 * (width + 16), blocks}.parameters() <= count) width += 16;
  return {width, (count - rows_outside_blocks * width) / (2 * width * blocks), blocks};
}

std::uint64_t Dimensions::parameters() const {
  return rows_outside_blocks * width + blocks * 2 * width * hidden;
}

Model::Model(Dimensions dimensions, std::uint64_t seed)
    : dimensions_(dimensions), seed_(seed), saved_(dimensions.blocks) {}

swapline::zero3::ParameterSpec Model::matrix(std::string name, std::size_t rows,
                                             std::size_t columns, double deviation) {
  seed_ = mix(seed_);
  const auto reach = static_cast<float>(deviation * std::sqrt(3));
  return {std::move(name),
          {rows, columns},
          [seed = seed_, reach](std::uint64_t first, std::span<float> values) {
            for (float& value : values) {
              value = reach * (static_cast<float>(mix(seed + first++) >> 40U) * 0x1p-23F - 1);
            }
          }};
}

std::vector<swapline::zero3::Layer> Model::layers() {
  const auto [width, hidden, blocks] = dimensions_;
  std::vector<swapline::zero3::Layer> layers;
  layers.push_back(
      {{matrix("embedding", context_bytes * vocabulary, width, 1 / std::sqrt(context_bytes))},
       [this](Weights weights) { embed(weights); },
       [this](Weights, Gradients gradients) { embed_backward(gradients); }});
  for (std::size_t index = 0; index < blocks; ++index) {
    layers.push_back(
        {{matrix(fmt::format("blocks.{}.up", index), hidden, width, 1 / std::sqrt(width)),
          matrix(fmt::format("blocks.{}.down", index), width, hidden,
                 0.5 / std::sqrt(hidden * blocks))},
         [this, index](Weights weights) { block(index, weights); },
         [this, index](Weights weights, Gradients gradients) {
           block_backward(index, weights, gradients);
         }});
  }
  layers.push_back(
      {{matrix("head", vocabulary, width, 0.1 / std::sqrt(width))},
       [this](Weights weights) { head(weights); },
       [this](Weights weights, Gradients gradients) { head_backward(weights, gradients); }});
  return layers;
}

const float* Model::widened(const ConstTensorView& weights) {
  scratch_.resize(weights.count());
  swapline::convert(weights, swapline::view_of(scratch_));
  return scratch_.data();
}

void Model::linear(const Matrix& input, const ConstTensorView& weights, Matrix& output,
                   float keep) {
  const std::size_t outputs = weights.shape[0];
  const std::size_t inputs = weights.shape[1];
  output.resize(batch_.size() * outputs);
  multiply({input.data(), inputs, CblasNoTrans}, {widened(weights), inputs, CblasTrans},
           output.data(), batch_.size(), outputs, inputs, keep);
}

Model::Matrix Model::linear_backward(const Matrix& input, const ConstTensorView& weights,
                                     const Matrix& output_gradient,
                                     const TensorView& weight_gradient) {
  const std::size_t outputs = weights.shape[0];
  const std::size_t inputs = weights.shape[1];
  Matrix input_gradient(input.size());
  multiply({output_gradient.data(), outputs, CblasNoTrans},
           {widened(weights), inputs, CblasNoTrans}, input_gradient.data(), batch_.size(), inputs,
           outputs, 0);
  multiply({output_gradient.data(), outputs, CblasTrans}, {input.data(), inputs, CblasNoTrans},
           scratch_.data(), outputs, inputs, batch_.size(), 0);
  swapline::convert(swapline::view_of(scratch_), weight_gradient);
  return input_gradient;
}

Model::Normalised Model::normalise() const {
  const std::size_t width = dimensions_.width;
  Normalised result{stream_, {}};
  for (std::size_t row = 0; row < batch_.size(); ++row) {
    const std::span<float> values = std::span(result.values).subspan(row * width, width);
    const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
    const float inverse =
        result.inverse_rms.emplace_back(1 / std::sqrt(squares / static_cast<float>(width) + 1e-6F));
    for (float& value : values) value *= inverse;
  }
  return result;
}

void Model::normalise_backward(const Normalised& input, const Matrix& gradient) {
  const std::size_t width = dimensions_.width;
  for (std::size_t row = 0; row < batch_.size(); ++row) {
    const float* values = &input.values[row * width];
    const float* incoming = &gradient[row * width];
    const float along =
        std::inner_product(values, values + width, incoming, 0.0F) / static_cast<float>(width);
    for (std::size_t column = 0; column < width; ++column) {
      stream_[row * width + column] +=
          input.inverse_rms[row] * (incoming[column] - along * values[column]);
    }
  }
}

void Model::embed(Weights weights) {
  const std::size_t width = dimensions_.width;
  const float* table = widened(weights[0]);
  stream_.assign(batch_.size() * width, 0);
  for (std::size_t row = 0; row < batch_.size(); ++row) {
    for (std::size_t position = 0; position < context_bytes; ++position) {
      const std::size_t entry = position * vocabulary + batch_[row].context[position];
      cblas_saxpy(static_cast<blasint>(width), 1, &table[entry * width], 1, &stream_[row * width],
                  1);
    }
  }
}

void Model::embed_backward(Gradients gradients) {
  const std::size_t width = dimensions_.width;
  scratch_.assign(gradients[0].count(), 0);
  for (std::size_t row = 0; row < batch_.size(); ++row) {
    for (std::size_t position = 0; position < context_bytes; ++position) {
      const std::size_t entry = position * vocabulary + batch_[row].context[position];
      cblas_saxpy(static_cast<blasint>(width), 1, &stream_[row * width], 1,
                  &scratch_[entry * width], 1);
    }
  }
  swapline::convert(swapline::view_of(scratch_), gradients[0]);
}

void Model::block(std::size_t index, Weights weights) {
  BlockActivations& saved = saved_[index];
  saved.input = normalise();
  linear(saved.input.values, weights[0], saved.hidden, 0);
  for (float& value : saved.hidden) value = std::max(value, 0.0F);
  linear(saved.hidden, weights[1], stream_, 1);
}

void Model::block_backward(std::size_t index, Weights weights, Gradients gradients) {
  const BlockActivations& saved = saved_[index];
  Matrix hidden_gradient = linear_backward(saved.hidden, weights[1], stream_, gradients[1]);
  for (std::size_t at = 0; at < hidden_gradient.size(); ++at) {
    if (saved.hidden[at] == 0) hidden_gradient[at] = 0;
  }
  normalise_backward(
      saved.input, linear_backward(saved.input.values, weights[0], hidden_gradient, gradients[0]));
}

void Model::head(Weights weights) {
  head_input_ = normalise();
  linear(head_input_.values, weights[0], logit_gradient_, 0);
  const auto examples = static_cast<float>(batch_.size());
  loss_ = 0;
  for (std::size_t row = 0; row < batch_.size(); ++row) {
    const std::span<float> logits =
        std::span(logit_gradient_).subspan(row * vocabulary, vocabulary);
    const float greatest = std::ranges::max(logits);
    const float wanted = logits[batch_[row].next] - greatest;
    float total = 0;
    for (float& logit : logits) total += logit = std::exp(logit - greatest);
    loss_ += (std::log(total) - wanted) / examples;
    for (float& odds : logits) odds /= total * examples;
    logits[batch_[row].next] -= 1 / examples;
  }
}

void Model::head_backward(Weights weights, Gradients gradients) {
  std::ranges::fill(stream_, 0);
  normalise_backward(
      head_input_, linear_backward(head_input_.values, weights[0], logit_gradient_, gradients[0]));
}

}  // namespace train_lm
