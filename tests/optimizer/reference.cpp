#include "tests/optimizer/reference.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "swapper/optimizer/arithmetic.hpp"

namespace swapline::testing {
namespace {

std::vector<float> scaled(std::vector<float> values, const std::function<float(float)>& change) {
  std::ranges::transform(values, values.begin(), change);
  return values;
}

Bytes rounded_master(const RamParameter& parameter) {
  return narrowed(scaled(parameter.master, [&](float value) { return value / parameter.scale; }),
                  parameter.dtype);
}

void adopt_edits(RamParameter& parameter) {
  const std::vector<float> live = scaled(widened(parameter.weights, parameter.dtype),
                                         [&](float value) { return value * parameter.scale; });
  if (parameter.steps == 0) parameter.master = live;
  const Bytes rounded = rounded_master(parameter);
  const std::size_t width = bytes_of(parameter.dtype, 1);
  for (std::size_t at = 0; at < parameter.count; ++at) {
    if (std::memcmp(&rounded[at * width], &parameter.weights[at * width], width) != 0)
      parameter.master[at] = live[at];
  }
}

void update(RamParameter& parameter, const Bytes& gradient, const Rule& rule,
            float gradient_scale) {
  adopt_edits(parameter);
  const std::vector<float> gradients = scaled(widened(gradient, parameter.gradient_dtype),
                                              [&](float value) { return value * gradient_scale; });
  RuleBlock block{parameter.count, parameter.master.data(), gradients.data(), {}};
  parameter.fields.resize(rule.kernel().fields.size(), std::vector<float>(parameter.count));
  std::ranges::transform(parameter.fields, block.state.begin(),
                         [](auto& field) { return field.data(); });
  rule.kernel().loops[0](rule.address(), rule.scalars(++parameter.steps), block);

  if (parameter.dtype == DType::f8_e4m3) {
    float largest = 0;
    for (const float value : parameter.master) largest = std::max(largest, std::abs(value));
    parameter.scale = optimizer::fitting_scale(parameter.scale, largest);
  }
  parameter.weights = rounded_master(parameter);
}

}  // namespace

Bytes narrowed(const std::vector<float>& values, DType dtype) {
  Bytes bytes(bytes_of(dtype, values.size()));
  convert({values.data(), DType::f32, {values.size()}}, {bytes.data(), dtype, {values.size()}});
  return bytes;
}

std::vector<float> widened(const Bytes& bytes, DType dtype) {
  std::vector<float> values(bytes.size() / bytes_of(dtype, 1));
  convert({bytes.data(), dtype, {values.size()}}, view_of(values));
  return values;
}

void RamParameter::accumulate(const Bytes& values, DType type, std::size_t first) {
  std::vector<float> sum =
      gradient ? widened(*gradient, gradient_dtype) : std::vector<float>(count, -0.0F);
  for (const float value : widened(values, type)) sum[first++] += value;
  gradient = narrowed(sum, gradient_dtype);
}

StepResult step_in_ram(std::vector<RamParameter>& parameters, const std::vector<Rule>& rules,
                       const StepOptions& options) {
  optimizer::GradientNorm norm;
  for (const RamParameter& parameter : parameters) {
    if (!parameter.gradient) continue;
    const optimizer::Tile whole{{0, parameter.dtype, parameter.gradient_dtype, false}, false, 0};
    measure(whole, {0, 0, 0, static_cast<std::uint32_t>(parameter.count)},
            reinterpret_cast<const std::byte*>(parameter.gradient->data()), norm);
  }
  StepResult result{norm.squares.is_finite(), std::sqrt(norm.squares.value()) / options.loss_scale};
  const double clip =
      options.max_grad_norm ? std::min(1.0, *options.max_grad_norm / (result.grad_norm + 1e-6)) : 1;
  for (RamParameter& parameter : parameters) {
    const std::optional<Bytes> gradient = std::exchange(parameter.gradient, std::nullopt);
    if (gradient && result.applied) {
      update(parameter, *gradient, rules[parameter.group],
             static_cast<float>(clip / options.loss_scale));
    }
  }
  return result;
}

std::vector<float> state_of(OptimizerSwapper& swapper, const SwapId& id, const std::string& field) {
  std::vector<float> values(swapper.info(id).count);
  const StateItem item{id, field, values};
  swapper.read_state({&item, 1});
  return values;
}

}  // namespace swapline::testing
