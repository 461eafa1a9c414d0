#include "model.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace train_lm {
namespace {

constexpr std::size_t rows_outside_blocks = (context_bytes + 1) * vocabulary;

/// SplitMix64: a random number for each index, so that any slice can be initialised alone.
std::uint64_t mix(std::uint64_t value) {
  value += 0x9E3779B97F4A7C15U;
  value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9U;
  value = (value ^ (value >> 27U)) * 0x94D049BB133111EBU;
  return value ^ (value >> 31U);
}

swapline::zero3::ParameterSpec matrix(std::uint64_t& seed, std::string name, std::size_t rows,
                                      std::size_t columns, double deviation) {
  seed = mix(seed);
  const auto reach = static_cast<float>(deviation * std::sqrt(3));
  return {std::move(name),
          {rows, columns},
          [seed, reach](std::uint64_t first, std::span<float> values) {
            for (float& value : values) {
              value = reach * (static_cast<float>(mix(seed + first++) >> 40U) * 0x1p-23F - 1);
            }
          }};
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

std::vector<swapline::zero3::Layer> Model::layers(std::uint64_t seed) {
  const auto [width, hidden, blocks] = dimensions;
  std::vector<swapline::zero3::Layer> layers;
  layers.push_back(
      {{matrix(seed, "embedding", context_bytes * vocabulary, width, 1 / std::sqrt(context_bytes))},
       [this](Weights weights) { embed(weights); },
       [this](Weights, Gradients gradients) { embed_backward(gradients); }});
  for (std::size_t index = 0; index < blocks; ++index) {
    layers.push_back(
        {{matrix(seed, fmt::format("blocks.{}.up", index), hidden, width, 1 / std::sqrt(width)),
          matrix(seed, fmt::format("blocks.{}.down", index), width, hidden,
                 0.5 / std::sqrt(hidden * blocks))},
         [this](Weights weights) { block(weights); },
         [this](Weights weights, Gradients gradients) { block_backward(weights, gradients); }});
  }
  layers.push_back(
      {{matrix(seed, "head", vocabulary, width, 0.1 / std::sqrt(width))},
       [this](Weights weights) { head(weights); },
       [this](Weights weights, Gradients gradients) { head_backward(weights, gradients); }});
  return layers;
}

}  // namespace train_lm
