#include <atomic>
#include <thread>

#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

using namespace std::chrono_literals;

/// Four parameters, far past the budget, on a disk whose reads can be held up.
class Overlap : public SwapperTest {
 protected:
  void SetUp() override {
    open();
    for (const std::string& name : names) add(name, 600'000);
    give_all();
    swapper->step();
  }

  void give_all() {
    for (const std::string& name : names) give_gradient(name);
  }

  void slow_down() {
    faults.on_request([this](aio::Request& request) {
      if (request.direction == Direction::read) ++reads;
      std::this_thread::sleep_for(1ms);
      return std::nullopt;
    });
  }

  const std::vector<std::string> names = {"a", "bb", "ccc", "dddd"};
  std::atomic<int> reads = 0;
};

TEST_F(Overlap, AParameterThatIsWaitedForJumpsTheQueueAndLeadsTheNextStep) {
  slow_down();
  for (const bool asks_at_once : {true, false}) {
    give_all();
    reads = 0;
    EXPECT_TRUE(swapper->step({.max_grad_norm = 1, .overlap = true}).applied);
    while (!asks_at_once && reads < 20) std::this_thread::sleep_for(1ms);
    swapper->wait_for("dddd");
    const int so_far = reads;
    swapper->wait();
    EXPECT_LT(so_far, reads / 2);
  }
}

TEST_F(Overlap, ACheckpointWaitsForNoUpdateAndHoldsItsResult) {
  slow_down();
  give_all();
  swapper->step({.overlap = true});
  swapper->wait_for("a");
  weights["a"][0] ^= 1U;
  const Transfer saved = swapper->checkpoint();
  const int so_far = reads;
  saved.wait();
  EXPECT_LT(so_far, reads * 3 / 4);
  const auto expected = weights;
  faults.heal();
  open();
  for (const std::string& name : names) add(name, 600'000);
  EXPECT_EQ(swapper->resume()->checkpoint.step, 2);
  EXPECT_TRUE(weights == expected);
}

TEST_F(Overlap, AFailureInTheBackgroundReachesEveryWayOfWaiting) {
  swapper->checkpoint().wait();
  const std::vector<std::function<void()>> ways = {
      [&] { swapper->wait_for("dddd"); }, [&] { swapper->wait(); }, [&] { give_all(); },
      [&] { swapper->checkpoint().wait(); }, [&] { swapper->close(); }};
  for (const auto& way : ways) {
    give_all();
    faults.fail_data(Direction::read, EIO);
    swapper->step({.overlap = true});
    EXPECT_TRUE(fails_with(ErrorCode::io, {"swapline.data"}, way));
    faults.heal();
    open();
    for (const std::string& name : names) add(name, 600'000);
    EXPECT_EQ(swapper->resume()->checkpoint.step, 1);
  }
}

TEST_F(Overlap, AStepThatHasBegunRefusesWhatItCannotHonour) {
  give_all();
  swapper->start_update("a");
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"clip"},
                         [&] { swapper->step({.max_grad_norm = 1}); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"step"}, [&] { swapper->checkpoint(); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"step"}, [&] { swapper->clear_gradients(); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"\"a\"", "started"}, [&] {
    swapper->accumulate_gradient("a", {gradients["a"].data(), DType::bf16, {1}});
  }));
  swapper->rule<AdamW>().lr *= 2;
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"hyperparameter"}, [&] { swapper->step(); }));
  swapper->rule<AdamW>().lr /= 2;
  EXPECT_TRUE(swapper->step().applied);
  EXPECT_EQ(swapper->info("a").steps, 2);
}

TEST_F(Overlap, AnEarlyUpdateEndsTheRunAtAGradientThatIsNotFinite) {
  give_all();
  gradients["bb"] = narrowed(std::vector<float>(600'000, NAN), DType::bf16);
  swapper->clear_gradients();
  swapper->set_gradient("bb", {gradients["bb"].data(), DType::bf16, {600'000}});
  const Bytes before = weights["bb"];
  swapper->start_update("bb");
  EXPECT_TRUE(
      fails_with(ErrorCode::invalid_argument, {"bb", "not finite"}, [&] { swapper->step(); }));
  EXPECT_THROW(swapper->checkpoint(), Error);
  EXPECT_TRUE(same(weights["bb"], before));
}

TEST_F(Overlap, PrefetchedStateIsNotReadByTheStep) {
  swapper->checkpoint().wait();
  options.memory = 64_MiB;
  open();
  for (const std::string& name : names) add(name, 600'000);
  swapper->resume();
  for (const std::string& name : names) swapper->prefetch_state(name);
  swapper->tensors().wait_all();
  give_all();
  EXPECT_EQ(traffic_of([&] { swapper->step(); }).read, 0);
}

}  // namespace
}  // namespace swapline::testing
