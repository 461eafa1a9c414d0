#pragma once

#include <cstring>

#include "aio/device/runtime.hpp"
#include "swapline/zero3.hpp"
#include "tests/optimizer/reference.hpp"

namespace swapline::testing {

/// Has all that makes ranks hang, and checks every weight that it is shown against a run in RAM.
/// Its gradients are eighths, so their sums are exact however the examples are shared out.
class AwkwardModel {
 public:
  static constexpr unsigned examples = 6;
  static std::vector<Rule> rules() { return {AdamW{.lr = 0.01}, Sgd{.lr = 30, .momentum = 0.9}}; }

  /// `gpu` is needed if the layers run on one.
  AwkwardModel(unsigned rank, unsigned ranks, aio::DeviceRuntime* gpu = nullptr)
      : rank_(rank), ranks_(ranks), gpu_(gpu) {
    add_layer(
        {{.name = "embedding", .shape = {301, 101}}, {.name = "embedding_scale", .shape = {}}});
    add_layer({});
    add_layer({{.name = "rarely", .shape = {1003}}},
              [](int step, unsigned example) { return step % 3 == 1 && example == 5; });
    add_layer({{.name = "wide", .shape = {70'001}},
               {.name = "empty", .shape = {0, 3}},
               {.name = "unused", .shape = {50}},
               {.name = "frozen", .shape = {999}, .trainable = false},
               {.name = "first only", .shape = {7}}});
    add_layer({{.name = "f8", .shape = {40, 41}, .dtype = DType::f8_e4m3, .scale = 0.04F},
               {.name = "unused f8", .shape = {33}, .dtype = DType::f8_e4m3, .scale = 0.5F},
               {.name = "gain", .shape = {5}, .dtype = DType::f32}},
              {}, 1);
    add_layer({{.name = "even steps", .shape = {2000}}},
              [](int step, unsigned) { return step % 2 == 0; });
    add_layer({{.name = "head", .shape = {301, 101}, .tied_to = "embedding"}});
  }
  AwkwardModel(const AwkwardModel&) = delete;

  /// Takes the steps from the driver's last to `last`, of two passes each.
  void train(zero3::Driver& driver, int last, const StepOptions& options = {.max_grad_norm = 1}) {
    while (step_ < static_cast<int>(driver.swapper().steps_done())) step_reference(options);
    while (step_ < last) {
      for (const bool is_last : {false, true}) {
        driver.forward();
        driver.backward({.update = is_last && !options.max_grad_norm});
      }
      const StepResult result = driver.step(options);
      const StepResult expected = step_reference(options);
      if (options.max_grad_norm) {
        EXPECT_EQ(result.grad_norm, expected.grad_norm);
      }
    }
    driver.forward();
  }

  const RamParameter& expected(const std::string& name) const { return ram_[index_.at(name)]; }

  std::vector<zero3::Layer> layers;
  int checked = 0;

 private:
  using Runs = std::function<bool(int step, unsigned example)>;

  static float first_value(std::uint64_t index) {
    return static_cast<float>(index * 7 % 101) / 101;
  }

  void add_layer(std::vector<zero3::ParameterSpec> specs, const Runs& runs = {},
                 std::size_t group = 0) {
    const std::size_t layer = layers.size();
    runs_.push_back(runs);
    for (zero3::ParameterSpec& spec : specs) {
      index_[spec.name] = spec.tied_to.empty() ? ram_.size() : index_.at(spec.tied_to);
      if (!spec.tied_to.empty()) continue;
      spec.initialize = [](std::uint64_t first, std::span<float> values) {
        for (float& value : values) value = first_value(first++);
      };
      std::vector<float> values(count_of(spec.shape));
      for (std::size_t at = 0; at < values.size(); ++at) values[at] = first_value(at) / spec.scale;
      const DType dtype = spec.dtype.value_or(DType::bf16);
      ram_.push_back(
          {dtype, DType::bf16, values.size(), group, narrowed(values, dtype), spec.scale});
    }
    layers.push_back(
        {.parameters = std::move(specs),
         .forward = [=, this](auto weights) { check(layer, weights); },
         .backward =
             [=, this](auto weights, auto gradients) {
               check(layer, weights);
               write(layer, gradients);
             },
         .group = group,
         .has_gradient =
             [=, this](std::size_t at) { return gradient(layer, at, rank_, ranks_).has_value(); },
         .take_scales = [this](auto scales) { scales_.assign(scales.begin(), scales.end()); }});
    if (runs)
      layers.back().runs = [=, this] { return gradient(layer, 0, rank_, ranks_).has_value(); };
  }

  /// The sum over one rank's examples.
  std::optional<Bytes> gradient(std::size_t layer, std::size_t at, unsigned rank,
                                unsigned ranks) const {
    const zero3::ParameterSpec& spec = layers[layer].parameters[at];
    std::optional<std::vector<float>> sum;
    for (unsigned example = rank; example < examples; example += ranks) {
      if (!spec.trainable || spec.name.starts_with("unused") ||
          (spec.name == "first only" && example > 0) ||
          (runs_[layer] && !runs_[layer](step_, example)))
        continue;
      if (!sum) sum.emplace(count_of(spec.shape));
      for (std::size_t index = 0; index < sum->size(); ++index) {
        (*sum)[index] +=
            static_cast<float>(
                static_cast<int>((index * 5 + index / 700 + example + step_ + layer) % 7) - 2) /
            8;
      }
    }
    return sum ? std::optional(narrowed(*sum, DType::bf16)) : std::nullopt;
  }

  StepResult step_reference(const StepOptions& options) {
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      for (std::size_t at = 0; at < layers[layer].parameters.size(); ++at) {
        const std::optional<Bytes> values = gradient(layer, at, 0, 1);
        for (int pass = 0; pass < 2 && values; ++pass)
          ram_[index_.at(layers[layer].parameters[at].name)].accumulate(*values, DType::bf16, 0);
      }
    }
    ++step_;
    return step_in_ram(ram_, rules(), options);
  }

  void copy(void* to, const void* from, std::size_t size) const {
    if (size > 0)
      gpu_ != nullptr ? gpu_->copy_now(0, to, from, size) : void(std::memcpy(to, from, size));
  }

  void check(std::size_t layer, std::span<const ConstTensorView> weights) {
    for (std::size_t at = 0; at < weights.size(); ++at, ++checked) {
      const zero3::ParameterSpec& spec = layers[layer].parameters[at];
      Bytes seen(weights[at].bytes());
      copy(seen.data(), weights[at].data, seen.size());
      ASSERT_TRUE(same(seen, expected(spec.name).weights))
          << spec.name << " at step " << step_ << " on rank " << rank_;
      ASSERT_EQ(scales_[at], expected(spec.name).scale) << spec.name;
    }
  }

  /// What has no gradient is filled with NaN.
  void write(std::size_t layer, std::span<const TensorView> gradients) const {
    for (std::size_t at = 0; at < gradients.size(); ++at) {
      if (gradients[at].data == nullptr) continue;
      const Bytes values =
          gradient(layer, at, rank_, ranks_).value_or(Bytes(gradients[at].bytes(), 0xFF));
      copy(gradients[at].data, values.data(), values.size());
    }
  }

  unsigned rank_;
  unsigned ranks_;
  aio::DeviceRuntime* gpu_;
  int step_ = 0;
  std::vector<Runs> runs_;
  std::map<std::string, std::size_t> index_;
  std::vector<RamParameter> ram_;
  std::vector<float> scales_;
};

}  // namespace swapline::testing
