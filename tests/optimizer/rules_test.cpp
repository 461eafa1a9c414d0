#include <bit>
#include <cfenv>
#include <cmath>

#include "swapper/rules/vector_target.hpp"
#include "tests/optimizer/reference.hpp"

namespace swapline::testing {
namespace {

/// One element of a textbook optimizer, in float64.
struct Element {
  double weight;
  double m = 0;
  double v = 0;
  double v_max = 0;
};

using Textbook = std::function<void(Element&, double gradient, int step)>;

Textbook textbook_adam(double decay, bool decoupled, bool amsgrad) {
  return [=](Element& e, double g, int step) {
    constexpr double lr = 0.01;
    decoupled ? e.weight *= 1 - lr* decay : g += decay * e.weight;
    e.m = 0.9 * e.m + 0.1 * g;
    e.v = 0.999 * e.v + 0.001 * g * g;
    e.v_max = std::max(e.v_max, e.v);
    const double v_hat = (amsgrad ? e.v_max : e.v) / (1 - std::pow(0.999, step));
    e.weight -= lr * e.m / (1 - std::pow(0.9, step)) / (std::sqrt(v_hat) + 1e-8);
  };
}

Textbook textbook_sgd(double momentum, double dampening, bool nesterov) {
  return [=](Element& e, double g, int step) {
    g += 0.1 * e.weight;
    e.m = step == 1 ? g : momentum * e.m + (1 - dampening) * g;
    e.weight -= 0.01 * (nesterov ? g + momentum * e.m : e.m);
  };
}

std::vector<std::pair<Rule, Textbook>> rules_and_textbooks() {
  const Textbook adamw = textbook_adam(0.01, true, false);
  return {
      {AdamW{.lr = 0.01}, adamw},
      {AdamW{.lr = 0.01, .maximize = true},
       [=](Element& e, double g, int step) { adamw(e, -g, step); }},
      {AdamW{.lr = 0.01, .weight_decay = 0.5, .amsgrad = true}, textbook_adam(0.5, true, true)},
      {Adam{.lr = 0.01, .weight_decay = 0.1}, textbook_adam(0.1, false, false)},
      {Sgd{.lr = 0.01, .weight_decay = 0.1}, textbook_sgd(0, 0, false)},
      {Sgd{.lr = 0.01, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1},
       textbook_sgd(0.9, 0.2, false)},
      {Sgd{.lr = 0.01, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true},
       textbook_sgd(0.9, 0, true)},
      {Adagrad{.lr_decay = 0.1, .weight_decay = 0.1, .initial_accumulator_value = 0.5},
       [](Element& e, double g, int step) {
         g += 0.1 * e.weight;
         e.v += g * g;
         e.weight -= 0.01 / (1 + 0.1 * (step - 1)) * g / (std::sqrt(0.5 + e.v) + 1e-10);
       }},
      {Lion{.lr = 0.01, .weight_decay = 0.1},
       [](Element& e, double g, int) {
         e.weight = e.weight * (1 - 0.01 * 0.1) - std::copysign(0.01, 0.9 * e.m + 0.1 * g);
         e.m = 0.99 * e.m + 0.01 * g;
       }},
  };
}

TEST(Rules, AgreeWithPlainFloat64ToRounding) {
  constexpr std::size_t count = 3001;
  const TempDir dir;
  for (const auto& [rule, textbook] : rules_and_textbooks()) {
    Bytes weights = narrowed(random_floats(count, 0), DType::bf16);
    std::vector<Element> elements;
    for (const float weight : widened(weights, DType::bf16)) elements.push_back({weight});
    OptimizerSwapper swapper({.paths = {dir.path()}, .memory = 4_MiB}, rule);
    swapper.add("w", {weights.data(), DType::bf16, {count}}, {.gradient_type = DType::f32});
    for (int step = 1; step <= 25; ++step) {
      std::vector<float> gradient = random_floats(count, step, step < 5 ? 1 : 0.01F);
      double squares = 0;
      for (std::size_t at = 0; at < count; ++at) {
        textbook(elements[at], gradient[at], step);
        squares += std::pow(gradient[at], 2);
      }
      swapper.set_gradient("w", view_of(gradient));
      EXPECT_NEAR(swapper.step().grad_norm / std::sqrt(squares), 1, 1e-13);
    }
    const std::vector<float> master = state_of(swapper, "w", "master");
    for (std::size_t at = 0; at < count; ++at)
      ASSERT_NEAR(master[at], elements[at].weight, 3e-6) << rule.kernel().name;
    EXPECT_TRUE(same(weights, narrowed(master, DType::bf16)));
  }
}

struct Format {
  DType dtype;
  int mantissa;
  int bias;
  unsigned largest;  // The code of the largest number.

  unsigned sign() const { return 1U << (bits_of(dtype) - 1); }

  /// By the definition, and as if the exponent went on past `largest`.
  double value_of(unsigned code) const {
    const int exponent = static_cast<int>(code >> mantissa);
    const unsigned significand =
        (code & ((1U << mantissa) - 1)) | (exponent > 0 ? 1U << mantissa : 0);
    return std::ldexp(significand, std::max(exponent, 1) - bias - mantissa);
  }

  std::vector<unsigned> codes_of(const std::vector<float>& values) const {
    const Bytes bytes = narrowed(values, dtype);
    std::vector<unsigned> codes;
    for (std::size_t at = 0; at < bytes.size(); at += bytes_of(dtype, 1)) {
      codes.push_back(dtype == DType::f8_e4m3 ? bytes[at] : bytes[at] | bytes[at + 1] << 8U);
    }
    return codes;
  }
};

class Conversion : public ::testing::TestWithParam<rules::VectorTarget> {
 protected:
  void SetUp() override {
    if (GetParam() > rules::supported_targets().back()) GTEST_SKIP() << "this CPU lacks it";
    rules::choose_target(GetParam());
  }
  void TearDown() override { rules::choose_target(rules::supported_targets().back()); }

  const std::vector<Format> formats = {
      {DType::bf16, 7, 127, 0x7F7F}, {DType::f16, 10, 15, 0x7BFF}, {DType::f8_e4m3, 3, 7, 0x7E}};
};
INSTANTIATE_TEST_SUITE_P(Targets, Conversion,
                         ::testing::Values(rules::VectorTarget::baseline, rules::VectorTarget::avx2,
                                           rules::VectorTarget::avx512));

TEST_P(Conversion, EveryNumberIsExactAndEveryMidpointRoundsToEven) {
  for (const Format& format : formats) {
    std::vector<float> exact;
    std::vector<float> probes;
    std::vector<unsigned> expected;
    for (unsigned code = 0; code <= format.largest; ++code) {
      const auto value = static_cast<float>(format.value_of(code));
      const auto midpoint =
          static_cast<float>((format.value_of(code) + format.value_of(code + 1)) / 2);
      exact.insert(exact.end(), {value, -value});
      probes.insert(probes.end(), {value, -value, std::nextafter(midpoint, 0.0F), midpoint,
                                   std::nextafter(midpoint, INFINITY)});
      expected.insert(expected.end(),
                      {code, code | format.sign(), code, code + code % 2, code + 1});
    }
    EXPECT_TRUE(same(format.codes_of(probes), expected)) << name_of(format.dtype);
    EXPECT_TRUE(same(widened(narrowed(exact, format.dtype), format.dtype), exact))
        << name_of(format.dtype);
  }
}

TEST_P(Conversion, NanAndInfinitySurvive) {
  for (const Format& format : formats) {
    for (const std::uint32_t bits :
         {0x7FC00000U, 0x7F800001U, 0xFFFFFFFFU, 0x7F800000U, 0xFF800000U}) {
      const auto special = std::bit_cast<float>(bits);
      for (const float back :
           widened(narrowed(std::vector(101, special), format.dtype), format.dtype)) {
        const bool is_nan = std::isnan(special) || format.dtype == DType::f8_e4m3;
        ASSERT_TRUE(is_nan ? std::isnan(back) : back == special)
            << name_of(format.dtype) << " " << bits;
      }
    }
  }
}

TEST(Rules, TheApplicationsRoundingModeChangesNoBit) {
  const TempDir dir;
  const auto train = [&](int mode) {
    std::vector<float> weights = random_floats(1000, 1);
    std::vector<float> gradient = random_floats(1000, 2);
    std::fesetround(mode);
    OptimizerSwapper swapper({.paths = {dir.path()}, .memory = 4_MiB}, AdamW{});
    swapper.add("w", view_of(weights));
    for (int piece = 0; piece < 3; ++piece) swapper.accumulate_gradient("w", view_of(gradient));
    swapper.step({.max_grad_norm = 1});
    EXPECT_EQ(std::fegetround(), mode);
    std::fesetround(FE_TONEAREST);
    return weights;
  };
  EXPECT_TRUE(same(train(FE_UPWARD), train(FE_TONEAREST)));
}

}  // namespace
}  // namespace swapline::testing
