#pragma once

#include <array>
#include <cmath>
#include <string_view>

#include "swapline/rule.hpp"

// The built-in rules' arithmetic. Logs on disk are replayed through it, so the operations, their
// order and the order of the scalars are part of the file format: a change needs a new name.
namespace swapline::rules {

struct AdamScalars {
  float sign;   // -1 to maximise.
  float decay;  // What multiplies the weight (decoupled), or the weight's share of the gradient.
  float one_minus_beta1;
  float beta2;
  float one_minus_beta2;
  float inverse_root_correction2;
  float eps;
  float step_size;
};

template <bool decoupled, bool amsgrad>
struct AdamKernel {
  static constexpr std::string_view name =
      decoupled ? (amsgrad ? "adamw-amsgrad" : "adamw") : (amsgrad ? "adam-amsgrad" : "adam");
  static constexpr auto fields = [] {
    using Name = std::string_view;
    if constexpr (amsgrad) {
      return std::array<Name, 3>{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    } else {
      return std::array<Name, 2>{"exp_avg", "exp_avg_sq"};
    }
  }();
  static constexpr bool pure = true;
  using Scalars = AdamScalars;

  static void update(const Scalars& s, float& weight, float gradient,
                     std::array<float, fields.size()>& state) {
    gradient *= s.sign;
    if constexpr (decoupled) {
      weight *= s.decay;
    } else {
      gradient += s.decay * weight;
    }
    state[0] += (gradient - state[0]) * s.one_minus_beta1;
    state[1] = state[1] * s.beta2 + (s.one_minus_beta2 * gradient) * gradient;
    if constexpr (amsgrad) state[2] = state[2] > state[1] ? state[2] : state[1];
    const float denominator = std::sqrt(state.back()) * s.inverse_root_correction2 + s.eps;
    weight -= s.step_size * (state[0] / denominator);
  }
};

struct SgdScalars {
  float sign;
  float weight_decay;
  float lr;
  float buffer_keeps;    // The momentum, or 0 on the first step.
  float buffer_takes;    // One less the dampening, or 1 on the first step.
  float gradient_share;  // The step is gradient_share * gradient + buffer_share * buffer.
  float buffer_share;
};

struct SgdKernel {
  static constexpr std::string_view name = "sgd";
  static constexpr std::array<std::string_view, 0> fields = {};
  static constexpr bool pure = true;
  using Scalars = SgdScalars;

  static void update(const Scalars& s, float& weight, float gradient,
                     std::array<float, 0>& /*state*/) {
    weight -= s.lr * (gradient * s.sign + s.weight_decay * weight);
  }
};

struct MomentumKernel {
  static constexpr std::string_view name = "sgd-momentum";
  static constexpr std::array<std::string_view, 1> fields = {"momentum_buffer"};
  static constexpr bool pure = true;
  using Scalars = SgdScalars;

  static void update(const Scalars& s, float& weight, float gradient, std::array<float, 1>& state) {
    gradient = gradient * s.sign + s.weight_decay * weight;
    state[0] = state[0] * s.buffer_keeps + gradient * s.buffer_takes;
    weight -= s.lr * (gradient * s.gradient_share + state[0] * s.buffer_share);
  }
};

struct AdagradKernel {
  static constexpr std::string_view name = "adagrad";
  static constexpr std::array<std::string_view, 1> fields = {"sum"};
  static constexpr bool pure = true;
  struct Scalars {
    float sign;
    float weight_decay;
    float head_start;  // The initial value of the sum on the first step; then 0.
    float eps;
    float lr;
  };

  static void update(const Scalars& s, float& weight, float gradient, std::array<float, 1>& state) {
    gradient = gradient * s.sign + s.weight_decay * weight;
    state[0] = (state[0] + s.head_start) + gradient * gradient;
    weight -= s.lr * (gradient / (std::sqrt(state[0]) + s.eps));
  }
};

struct LionKernel {
  static constexpr std::string_view name = "lion";
  static constexpr std::array<std::string_view, 1> fields = {"exp_avg"};
  static constexpr bool pure = true;
  struct Scalars {
    float sign;
    float decay;
    float beta1;
    float one_minus_beta1;
    float beta2;
    float one_minus_beta2;
    float lr;
  };

  static void update(const Scalars& s, float& weight, float gradient, std::array<float, 1>& state) {
    gradient *= s.sign;
    const float blend = state[0] * s.beta1 + gradient * s.one_minus_beta1;
    const float direction = blend == 0 ? 0 : std::copysign(1.0F, blend);
    weight = weight * s.decay - s.lr * direction;
    state[0] = state[0] * s.beta2 + gradient * s.one_minus_beta2;
  }
};

/// The built-in kernel of this name, or null.
const RuleKernel* find_builtin_kernel(std::string_view name);

/// Whether a group that began with `kept` can take steps from a rule that now wants `wanted`.
bool can_serve(const RuleKernel& kept, const RuleKernel& wanted);

}  // namespace swapline::rules
