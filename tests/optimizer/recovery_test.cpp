// Whatever goes wrong, the error names the cause and the last checkpoint stays whole.

#include "tests/optimizer/custom_rules.hpp"
#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

class Recovery : public SwapperTest {
 protected:
  static constexpr std::size_t count = 1'000'003;

  void SetUp() override {
    reopen();
    train("w", 4);
    swapper->checkpoint({.extra = "step four"}).wait();
    saved_weights = weights["w"];
    saved_moment = state_of(*swapper, "w", "exp_avg_sq");
  }

  std::optional<Resumed> reopen() {
    open();
    add("w", count);
    return swapper->resume();
  }

  void expect_checkpoint_whole() {
    faults.heal();
    EXPECT_EQ(reopen().value_or(Resumed{}).extra, "step four");
    EXPECT_EQ(swapper->steps_done(), 4);
    EXPECT_TRUE(same(weights["w"], saved_weights));
    EXPECT_TRUE(same(state_of(*swapper, "w", "exp_avg_sq"), saved_moment));
  }

  void expect_mismatch(std::initializer_list<std::string> words) {
    const auto before = weights;
    EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, words, [&] { swapper->resume(); }));
    EXPECT_TRUE(weights == before);
  }

  fs::path data = dir / "swapline.data";
  Bytes saved_weights;
  std::vector<float> saved_moment;
};

TEST_F(Recovery, LaterStepsNeverOverwriteTheCheckpointOrSync) {
  faults.take_calls();
  train("w", 10);
  EXPECT_THAT(faults.take_calls(), ::testing::Each(::testing::Not(::testing::StartsWith("sync"))));
  expect_checkpoint_whole();
}

TEST_F(Recovery, AFullDiskIsFoundBeforeAnyWeightChangesAndTheStepCanBeRepeated) {
  add("more", count);
  const auto before = weights;
  give_gradient("w");
  give_gradient("more");
  faults.fail_calls("reserve", ENOSPC);
  EXPECT_TRUE(fails_with(ErrorCode::no_space, {data, "MiB"}, [&] { swapper->step(); }));
  EXPECT_TRUE(weights == before);
  faults.heal();
  EXPECT_TRUE(swapper->step().applied);
  EXPECT_EQ(swapper->info("more").steps, 1);
  expect_checkpoint_whole();
}

TEST_F(Recovery, AFailedStepRefusesAllFurtherWork) {
  for (const Direction direction : {Direction::read, Direction::write}) {
    give_gradient("w");
    faults.fail_data(direction, EIO, 20);
    const auto is_that_error = [&](const std::function<void()>& call) {
      return fails_with(ErrorCode::io, {"\"w\"", data, "Input/output"}, call);
    };
    EXPECT_TRUE(is_that_error([&] { swapper->step(); }));
    faults.heal();
    EXPECT_TRUE(is_that_error([&] { swapper->step(); }));
    EXPECT_TRUE(is_that_error([&] { swapper->checkpoint(); }));
    expect_checkpoint_whole();
  }
}

TEST_F(Recovery, AFailedSyncStopsTheRunEvenIfNobodyWaited) {
  train("w");
  faults.fail_calls("sync", EIO);
  swapper->checkpoint();
  faults.heal();
  for (int attempt = 0; attempt < 2; ++attempt)
    EXPECT_TRUE(fails_with(ErrorCode::io, {"sync"}, [&] { swapper->step(); }));
  expect_checkpoint_whole();
}

TEST_F(Recovery, HalfAnAccumulationIsNeverApplied) {
  add("large", 3 * count);
  const Bytes gradient = weights["large"];
  faults.fail_data(Direction::write, ENOSPC, 3);
  EXPECT_TRUE(fails_with(ErrorCode::no_space, {"large"}, [&] {
    swapper->accumulate_gradient("large", {gradient.data(), DType::bf16, {3 * count}});
  }));
  faults.heal();
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"clear_gradients", "No space"},
                         [&] { swapper->step(); }));
  swapper->clear_gradients();
  train("w");
  EXPECT_TRUE(same(weights["large"], gradient));
}

TEST_F(Recovery, FlippedBytesAreCaughtWhenResumingAndWhenStepping) {
  const auto flip_every_block = [&] {
    Bytes bytes = read_file(data);
    for (std::size_t at = 4096; at < bytes.size(); at += 4096) bytes[at] ^= 1U;
    write_file(data, bytes);
  };
  flip_every_block();
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"\"w\"", data, "checksum"}, [&] { train("w"); }));
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"\"w\"", data, "checksum"}, [&] { reopen(); }));
}

TEST_F(Recovery, ACutOrDeletedDataFileStopsTheNextStep) {
  fs::resize_file(data, 1_MiB);
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data, "truncated"}, [&] { train("w"); }));
  fs::remove(data);
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {data, "deleted"}, [&] { swapper->step(); }));
  EXPECT_TRUE(same(weights["w"], saved_weights));
}

TEST_F(Recovery, AChangedLayoutNamesTheFirstDifference) {
  open();
  expect_mismatch({"\"w\"", "not registered"});
  add("w", count + 1);
  expect_mismatch({"\"w\"", "bf16[1000003]", "bf16[1000004]"});
  open();
  add("w", count, DType::f32);
  expect_mismatch({"\"w\"", "f32"});
  open(Lion{});
  add("w", count);
  expect_mismatch({"adamw", "lion"});
  open();
  add("w", count);
  add("new", 1);
  expect_mismatch({"\"new\"", "does not have it"});
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"resume()"}, [&] { swapper->step(); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"resume()"}, [&] { swapper->checkpoint(); }));
  expect_checkpoint_whole();
}

TEST_F(Recovery, GroupsComeLaterAndNamesInAnyOrder) {
  const std::size_t group = swapper->add_group(Lion{.lr = 0.1});
  add("later", 5000, DType::bf16, {.group = group});
  train("later", 2);
  swapper->checkpoint().wait();
  const auto expected = weights;
  open().add_group(Lion{});
  add("later", 5000, DType::bf16, {.group = group});
  add("w", count);
  swapper->resume();
  EXPECT_TRUE(weights == expected);
}

TEST_F(Recovery, WeightsCanMoveBetweenTheCallerAndTheStore) {
  open().declare("w", DType::bf16, {count});
  swapper->resume();
  Bytes stored(2 * count);
  swapper->read_weights("w", {stored.data(), DType::bf16, {count}}).wait();
  EXPECT_TRUE(same(stored, saved_weights));
  swapper->checkpoint({.extra = "step four"}).wait();
  expect_checkpoint_whole();
}

TEST_F(Recovery, AnEditJustBeforeACheckpointSurvivesTheResume) {
  weights["w"][10] ^= 0x40U;
  saved_weights = weights["w"];
  swapper->checkpoint({.extra = "step four"}).wait();
  expect_checkpoint_whole();
}

TEST_F(Recovery, AStoreOpenedForItsTensorsKeepsTheOptimizer) {
  swapper.reset();
  Store store({.paths = {dir.path()}, .memory = 4_MiB});
  put(store, "note", Bytes(20_MiB));
  store.commit({.extra = "step four"});
  store.close();
  expect_checkpoint_whole();
}

TEST_F(Recovery, RollingBackToANamedCheckpointDropsLaterOnes) {
  swapper->checkpoint({.name = "good", .extra = "step four"}).wait();
  train("w", 3);
  swapper->checkpoint({.name = "bad"}).wait();
  EXPECT_EQ(swapper->roll_back("good").checkpoint.step, 4);
  EXPECT_TRUE(same(weights["w"], saved_weights));
  EXPECT_EQ(swapper->checkpoints().back().name, "good");
  expect_checkpoint_whole();
}

using Limits = SwapperTest;

TEST_F(Limits, ABudgetTooSmallForTheSavedTilesSaysWhatWouldDo) {
  options.memory = 128_MiB;
  options.tile_elements = 1U << 18U;
  open();
  add("w", 1'000'000);
  train("w");
  swapper->checkpoint().wait();

  options.memory = 4_MiB;
  open();
  EXPECT_TRUE(fails_with(ErrorCode::budget_too_small, {"4 MiB", "they need 10 MiB"},
                         [&] { add("w", 1'000'000); }));
  options.tile_elements = 0;
  open();
  add("w", 1'000'000);
  EXPECT_TRUE(fails_with(ErrorCode::budget_too_small, {"\"w\"", "they need 10 MiB"},
                         [&] { swapper->resume(); }));
  options.memory = 10_MiB;
  open();
  add("w", 1'000'000);
  EXPECT_TRUE(swapper->resume());
}

struct RewrittenRmsProp : RmsProp {
  static void update(const Scalars& s, float& weight, float gradient,
                     std::array<float, 1>& /*state*/) {
    weight -= s.lr * gradient;
  }
};

TEST_F(Limits, ARuleThatChangedUnderItsNameIsCaught) {
  open(RmsProp{});
  add("w", 1'000'000);
  train("w", 3);
  swapper->checkpoint().wait();
  open(RewrittenRmsProp{});
  add("w", 1'000'000);
  EXPECT_TRUE(
      fails_with(ErrorCode::layout_mismatch, {"rmsprop", "changed"}, [&] { swapper->resume(); }));
}

}  // namespace
}  // namespace swapline::testing
