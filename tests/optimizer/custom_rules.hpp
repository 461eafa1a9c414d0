#pragma once

#include <cmath>

#include "swapline/rule.hpp"

namespace swapline::testing {

struct RmsProp {
  static constexpr std::string_view name = "rmsprop";
  static constexpr std::array<std::string_view, 1> fields = {"square_avg"};
  static constexpr bool pure = true;

  double lr = 1e-2;

  struct Scalars {
    float lr;
  };
  Scalars scalars(std::uint64_t /*step*/) const { return {static_cast<float>(lr)}; }

  static void update(const Scalars& s, float& weight, float gradient, std::array<float, 1>& state) {
    state[0] = 0.99F * state[0] + 0.01F * gradient * gradient;
    weight -= s.lr * gradient / (std::sqrt(state[0]) + 1e-8F);
  }
};

/// Reads its own members as it updates, so replaying it later would go wrong.
struct ImpureRule {
  static constexpr std::string_view name = "impure";
  static constexpr std::array<std::string_view, 2> fields = {"last", "total"};

  double lr = 1e-2;

  struct Scalars {
    float step;
  };
  static Scalars scalars(std::uint64_t step) { return {static_cast<float>(step)}; }

  void update(const Scalars& s, float& weight, float gradient, std::array<float, 2>& state) const {
    state[1] += state[0];
    state[0] = gradient;
    weight -= static_cast<float>(lr) * (gradient + state[1] / s.step);
  }
};

}  // namespace swapline::testing
