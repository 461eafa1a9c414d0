// What the swapper reads and writes, by its own exact counters.

#include "tests/optimizer/custom_rules.hpp"
#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

using TrafficTest = SwapperTest;

constexpr std::size_t many = 3'000'000;
constexpr double manifest_bytes = 100'000;

TEST_F(TrafficTest, EveryStepCostsTheSameAndWhatTheLogPromises) {
  struct Case {
    Rule rule;
    DType weights;
    DType gradient;
    Traffic most;
  };
  for (const Case& one : {Case{AdamW{}, DType::bf16, DType::bf16, {14, 5.34}},
                          Case{AdamW{}, DType::bf16, DType::f32, {14, 8}},
                          Case{AdamW{}, DType::f32, DType::f32, {8, 8}},
                          Case{RmsProp{}, DType::bf16, DType::bf16, {10, 4}},
                          Case{ImpureRule{}, DType::bf16, DType::bf16, {12, 12}},
                          Case{Sgd{}, DType::f32, DType::f32, {0, 0}}}) {
    options.durable = false;
    open(one.rule);
    add("w", many, one.weights, {.gradient_type = one.gradient});
    train("w", 4, one.gradient);
    for (int step = 0; step < 3; ++step) {
      const Traffic traffic = traffic_of([&] { train("w", 1, one.gradient); }, many);
      // The cache takes up to a tenth off.
      EXPECT_NEAR(traffic.read, 0.95 * one.most.read, 0.05 * one.most.read)
          << one.rule.kernel().name;
      EXPECT_NEAR(traffic.written, 0.95 * one.most.written, 0.06 * one.most.written)
          << one.rule.kernel().name;
    }
  }
}

TEST_F(TrafficTest, RegisteringMovesNothingAndEnoughBudgetMeansNoIo) {
  options.memory = 80_MiB;
  open();
  const Traffic traffic = traffic_of([&] {
    add("w", many);
    train("w", 3);
    const Bytes gradient = gradients["w"];
    swapper->accumulate_gradient("w", {gradient.data(), DType::bf16, {many}});
    swapper->step();
  });
  EXPECT_EQ(traffic.read + traffic.written, 0);
  const Stats stats = swapper->stats();
  EXPECT_GT(stats.cache_hits, 0);
  EXPECT_EQ(stats.cache_misses, 0);
  EXPECT_EQ(stats.stall_seconds, 0);
  EXPECT_GE(stats.memory_in_use, 14 * many);
}

TEST_F(TrafficTest, HalfTheStateInMemoryNearlyHalvesTheReads) {
  constexpr std::size_t count = 40'000'000;
  options.memory = 6 * count;
  open();
  add("w", count);
  train("w", 3);
  EXPECT_LE(traffic_of([&] { train("w", 3); }, 3 * count).read, 0.55 * 14);
  EXPECT_GT(swapper->stats().stall_seconds, 0);
}

TEST_F(TrafficTest, StagingThatWidensBetweenParametersChangesNoBitAndResumes) {
  options.memory = 128_MiB;
  const auto register_all = [&] {
    open();
    add("a", many);
    swapper->declare("idle", DType::bf16, {200'000'000});
    add("b", many);
  };
  register_all();
  for (const char* name : {"a", "b"}) give_gradient(name);
  swapper->step();
  swapper->checkpoint().wait();
  const Bytes saved = weights["a"];
  EXPECT_TRUE(same(weights["b"], saved));
  register_all();
  EXPECT_FALSE(same(weights["b"], saved));
  ASSERT_TRUE(swapper->resume());
  EXPECT_TRUE(same(weights["a"], saved));
  EXPECT_TRUE(same(weights["b"], saved));
}

TEST_F(TrafficTest, TheCacheFollowsTheParametersThatAreBeingTrained) {
  options.memory = 64_MiB;
  open();
  add("early", many);
  add("late", many);
  train("early", 2);
  train("late", 11);
  EXPECT_EQ(traffic_of([&] { train("late"); }).read, 0);
}

TEST_F(TrafficTest, ParametersWithoutGradientsAreUntouchedAndWrittenOnce) {
  open(AdamW{.weight_decay = 0.5});
  const std::size_t frozen_group = swapper->add_group(Lion{});
  const Bytes frozen = add("frozen", many);
  const Bytes neighbour = add("neighbour", 100);
  const Bytes scaled = add("scaled", 50'000, DType::f8_e4m3, {frozen_group, std::nullopt, 0.5F});
  Bytes counters = random_bytes(8000, 1);
  swapper->add("counters", {counters.data(), DType::i64, {1000}});
  add("trained", 100);

  EXPECT_EQ(traffic_of([&] { train("trained", 3); }).written, 0);
  EXPECT_NEAR(traffic_of([&] { swapper->checkpoint().wait(); }).written, 2 * many + 58'000,
              manifest_bytes);
  train("trained");
  const Traffic again = traffic_of([&] { swapper->checkpoint().wait(); });
  EXPECT_EQ(again.read, 0);
  EXPECT_LT(again.written, manifest_bytes);

  EXPECT_TRUE(same(weights["frozen"], frozen) && same(weights["neighbour"], neighbour) &&
              same(weights["scaled"], scaled));
  EXPECT_EQ(swapper->info("neighbour").steps, 0);
  EXPECT_EQ(swapper->info("trained").steps, 4);
  EXPECT_EQ(swapper->stats().lifetime_bytes_written, swapper->stats().bytes_written);
}

TEST_F(TrafficTest, ACheckpointEveryStepAddsAlmostNothing) {
  options.memory = 32_MiB;
  open();
  add("w", many);
  const auto iterate = [&] {
    for (int step = 0; step < 3; ++step) {
      train("w");
      swapper->checkpoint().wait();
    }
  };
  iterate();
  iterate();
  const std::uint64_t size = swapper->stats().disk_reserved;
  EXPECT_LE(traffic_of(iterate, 3 * many).written, 5.4);
  for (int round = 0; round < 5; ++round) iterate();
  EXPECT_LE(swapper->stats().disk_reserved, size + size / 8);

  const std::uint64_t lifetime = swapper->stats().lifetime_bytes_written;
  EXPECT_NEAR(static_cast<double>(open().stats().lifetime_bytes_written),
              static_cast<double>(lifetime), manifest_bytes);
}

TEST_F(TrafficTest, GradientsThatSpillServeAsTheLogAndSmallOnesGatherFirst) {
  constexpr std::size_t small = 1000;
  open();
  for (std::size_t index = 0; index < many / small; ++index) add(std::to_string(index), small);
  const Bytes gradient = narrowed(random_floats(small, 1), DType::bf16);
  const auto iterate = [&] {
    for (int step = 0; step < 3; ++step) {
      for (std::size_t index = many / small; index-- > 0;) {
        swapper->accumulate_gradient(std::to_string(index),
                                     {gradient.data(), DType::bf16, {small}});
      }
      swapper->step();
    }
  };
  iterate();
  const Traffic traffic = traffic_of(iterate, 3 * many);
  EXPECT_LE(traffic.written, 2 + 4.2);  // Each gradient once, and a third of the snapshots.
  EXPECT_LE(traffic.read, 2 + 14.2);
}

TEST_F(TrafficTest, StoredWeightsAreInitialisedInPiecesAndNotReadByASteadyStep) {
  constexpr std::size_t count = 10'000'000;
  open();
  swapper->declare("w", DType::bf16, {count / 100, 100});
  std::uint64_t filled = 0;
  const Traffic setup = traffic_of(
      [&] {
        swapper->initialize("w", [&](std::uint64_t first, const TensorView& piece) {
          EXPECT_EQ(first, filled);
          EXPECT_LE(piece.bytes(), 8_MiB);
          std::fill_n(static_cast<std::uint16_t*>(piece.data), piece.count(), 0x3F80);
          filled += piece.count();
        });
      },
      count);
  EXPECT_EQ(filled, count);
  EXPECT_EQ(setup.read, 0);
  EXPECT_LE(setup.written, 2);
  EXPECT_EQ(state_of(*swapper, "w", "master"), std::vector<float>(count, 1));
  train("w", 3);
  const Traffic step = traffic_of([&] { train("w"); }, count);
  EXPECT_LE(step.read, 14.1);
  EXPECT_LE(step.written, 2 + 5.4);
}

}  // namespace
}  // namespace swapline::testing
