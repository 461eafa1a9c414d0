#include "swapper/rules/compact.hpp"

#include <cmath>
#include <numeric>
#include <random>

#include "swapper/rules/vector_target.hpp"
#include "swapper/store/checksum.hpp"
#include "tests/optimizer/custom_rules.hpp"
#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

/// The norm of the difference, over that of `expected` less `origin`.
double distance(const std::vector<float>& actual, const std::vector<float>& expected,
                const std::vector<float>& origin = {}) {
  double error = 0;
  double size = 0;
  for (std::size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(actual[index] - expected[index], 2);
    size += std::pow(expected[index] - (origin.empty() ? 0 : origin[index]), 2);
  }
  return std::sqrt(error / size);
}

std::vector<float> round_trip(std::vector<float> values, bool is_squares, std::uint64_t seed = 0) {
  values.resize(rules::compact_group);
  std::array<std::uint8_t, rules::compact_group> codes{};
  rules::GroupRange range = 0;
  rules::compress(values.data(), {codes.data(), &range, is_squares}, 1, rules::Noise(seed, 0));
  rules::expand({codes.data(), &range, is_squares}, values.data(), 1);
  return values;
}

TEST(CompactCodes, RoundingIsUnbiasedAndKeepsWhatIsOnTheGrid) {
  for (const bool is_squares : {false, true}) {
    const std::vector<float> values = {1.001F, 0.3F, 0, is_squares ? 1e-6F : -0.01F};
    std::vector<double> mean(values.size());
    for (int seed = 0; seed < 20'000; ++seed) {
      const std::vector<float> rounded = round_trip(values, is_squares, seed << 4);
      for (std::size_t index = 0; index < mean.size(); ++index)
        mean[index] += rounded[index] / 20'000.0;
      ASSERT_EQ(round_trip(rounded, is_squares, seed + 1), rounded);
    }
    for (std::size_t index = 0; index < mean.size(); ++index)
      EXPECT_NEAR(mean[index], values[index], 1e-3 * std::abs(values[index]));
  }
}

TEST(CompactCodes, ExtremesErrTowardsASmallerStep) {
  EXPECT_GT(round_trip({1, 1e-30F}, true)[1], 1e-30F);
  EXPECT_EQ(round_trip({1, 1e-30F}, false)[1], 0);
  EXPECT_EQ(round_trip({INFINITY}, true)[0], INFINITY);
  EXPECT_TRUE(std::isnan(round_trip({-NAN}, false)[0]));
  EXPECT_LT(round_trip({1e-44F, 1e-40F}, true)[0], 1e-37F);
}

TEST(CompactCodes, AMasterAlwaysRoundsToItsWeight) {
  for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
    const auto weight = static_cast<std::uint16_t>(bits);
    for (const std::int8_t correction : {-128, -1, 127}) {
      float master = 0;
      rules::join_master(&weight, &correction, &master, 1);
      if (std::isnan(master)) continue;
      ASSERT_EQ(narrowed({master}, DType::bf16),
                Bytes({static_cast<std::uint8_t>(bits), static_cast<std::uint8_t>(bits >> 8U)}));
    }
  }
}

/// A digest of all that the codecs make of arbitrary bits, narrow groups and extremes.
std::uint64_t digest_of_codecs() {
  constexpr std::size_t groups = 256;
  constexpr std::size_t count = groups * rules::compact_group;
  constexpr std::array<std::uint32_t, 6> extremes = {0,          1,          0x80000000,
                                                     0x7F7FFFFF, 0xFF800000, 0xFFFFFFFF};
  std::mt19937 random(1);
  std::vector<float> values(count);
  for (std::size_t index = 0; index < count; ++index) {
    const std::uint32_t bits = 0x30000000 ^ random() >> (index / rules::compact_group % 16);
    const std::size_t rare = random() % 1024;
    values[index] = std::bit_cast<float>(rare < extremes.size() ? extremes[rare] : bits);
  }
  std::uint64_t digest = 0;
  const auto add = [&digest](const auto&... arrays) {
    ((digest = 3 * digest + store::checksum_of(arrays.data(), std::span(arrays).size_bytes())),
     ...);
  };
  std::vector<float> restored(count);
  for (const bool is_squares : {false, true}) {
    std::vector<std::uint8_t> codes(count);
    std::vector<rules::GroupRange> ranges(groups);
    const rules::CompactField field{codes.data(), ranges.data(), is_squares};
    rules::compress(values.data(), field, groups, rules::Noise(7, 640));
    rules::expand(field, restored.data(), groups);
    add(codes, ranges, restored);
  }
  std::vector<std::uint16_t> weights(count);
  std::vector<std::int8_t> corrections(count);
  rules::split_master(values.data(), weights.data(), corrections.data(), count, rules::Noise(8, 3));
  rules::join_master(weights.data(), corrections.data(), restored.data(), count);
  add(weights, corrections, restored);
  return digest;
}

TEST(CompactCodes, EveryVectorUnitGivesTheBitsOfEarlierVersions) {
  for (const rules::VectorTarget target : rules::supported_targets()) {
    rules::choose_target(target);  // The last is the default.
    EXPECT_EQ(digest_of_codecs(), 0x57464F1A837830C9U) << rules::name_of(target);
  }
}

class Compact : public SwapperTest {
 protected:
  void SetUp() override { options.state = StateKind::compact; }
  void TearDown() override { rules::choose_target(rules::supported_targets().back()); }

  void reopen(const Rule& rule = AdamW{}) {
    open(rule);
    add("small", 77);
    add("large", 300'001);
    add("fp32", 1000, DType::f32);
    add("half", 1000, DType::f16);
    swapper->resume();
  }

  void train_all(int steps) {
    for (; steps > 0; --steps) {
      for (const char* name : {"small", "large"}) give_gradient(name);
      give_gradient("fp32", DType::f32);
      give_gradient("half", DType::f16);
      swapper->step({.overlap = steps % 2 == 0});
      swapper->wait();
    }
  }
};

TEST_F(Compact, NoSettingAndNoResumeChangesABit) {
  options.durable = false;
  reopen();
  train_all(6);
  const auto expected = weights;
  options.durable = true;
  options.tile_elements = 3072;
  options.memory = 32_MiB;
  for (const rules::VectorTarget target : rules::supported_targets()) {
    rules::choose_target(target);
    swapper.reset();
    fs::remove_all(dir.path());
    reopen();
    train_all(2);
    swapper->checkpoint().wait();
    train_all(1);
    reopen();
    train_all(4);
    EXPECT_TRUE(weights == expected);
  }
}

TEST_F(Compact, EveryRuleFollowsItsExactRun) {
  options.durable = false;
  for (const Rule& rule :
       std::vector<Rule>{AdamW{.lr = 1e-4}, Adam{.lr = 1e-4, .amsgrad = true},
                         Sgd{.lr = 1e-4, .momentum = 0.9}, Adagrad{.lr = 1e-3}, Lion{}}) {
    std::vector<std::vector<float>> masters;
    for (const StateKind kind : {StateKind::exact, StateKind::compact}) {
      options.state = kind;
      open(rule);
      add("w", 5000);
      masters.push_back(state_of(*swapper, "w", "master"));
      train("w", 200);
      masters.push_back(state_of(*swapper, "w", "master"));
    }
    EXPECT_LT(distance(masters[3], masters[1], masters[0]), 0.2) << rule.kernel().name;
  }
}

TEST_F(Compact, ASecondMomentDecaysRatherThanStalls) {
  open();
  add("w", 4096);
  train("w");
  const std::vector<float> before = state_of(*swapper, "w", "exp_avg_sq");
  const Bytes zeros(2 * 4096);
  for (int step = 0; step < 1000; ++step) {
    swapper->set_gradient("w", {zeros.data(), DType::bf16, {4096}});
    swapper->step();
  }
  const std::vector<float> after = state_of(*swapper, "w", "exp_avg_sq");
  EXPECT_NEAR(std::accumulate(after.begin(), after.end(), 0.0) /
                  std::accumulate(before.begin(), before.end(), 0.0),
              std::pow(0.999, 1000), 0.01);
}

TEST_F(Compact, AStepMovesThreeBytesEachWay) {
  open();
  add("w", 20'000'000);
  train("w");
  const Traffic traffic = traffic_of([&] { train("w"); }, 20e6);
  EXPECT_NEAR(traffic.read, 3.05, 0.15);
  EXPECT_NEAR(traffic.written, 3.05, 0.15);
}

TEST_F(Compact, ResumingConvertsBothWaysAndTheReaderAgrees) {
  options.state = StateKind::exact;
  reopen();
  train_all(3);
  for (const StateKind kind : {StateKind::compact, StateKind::exact}) {
    swapper->checkpoint().wait();
    const auto expected = weights;
    std::map<std::string, std::vector<float>> before;
    for (const std::string& field : swapper->info("large").fields) {
      before[field] = state_of(*swapper, "large", field);
      std::vector<float> seen(300'000);
      const FieldRead item{"large", field, view_of(seen), 1};
      StoreReader({dir.path()}).read({&item, 1});
      EXPECT_TRUE(std::ranges::equal(seen, std::span(before[field]).subspan(1))) << field;
    }
    options.state = kind;
    reopen();
    EXPECT_TRUE(weights == expected);
    EXPECT_EQ(swapper->info("large").compact, kind == StateKind::compact);
    EXPECT_FALSE(swapper->info("half").compact);
    EXPECT_EQ(swapper->info("large").steps, swapper->steps_done());
    for (const auto& [field, values] : before) {
      const double allowed = kind == StateKind::exact ? 0 : field == "master" ? 2e-5 : 0.05;
      EXPECT_LE(distance(state_of(*swapper, "large", field), values), allowed) << field;
    }
    train_all(1);
  }
}

TEST_F(Compact, PrunedWeightsStayPruned) {
  open(AdamW{.lr = 0});
  Bytes& pruned = add("w", 1000);
  swapper->rule<AdamW>().lr = 1e-3;
  train("w", 3);
  swapper->rule<AdamW>().lr = 0;
  std::ranges::fill(pruned, 0);
  train("w");
  EXPECT_EQ(widened(pruned, DType::bf16), std::vector<float>(1000));
}

TEST_F(Compact, AUsersRuleIsRefused) {
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"built-in"}, [&] { open(RmsProp{0.1}); }));
}

}  // namespace
}  // namespace swapline::testing
