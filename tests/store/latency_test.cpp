// A drive that is slow to answer moves no more in a round trip than it has been asked for at once.

#include <future>

#include "tests/support/faults.hpp"
#include "tests/support/gpu.hpp"

namespace swapline::testing {
namespace {

using namespace std::chrono_literals;

/// Whether `action` asks for `wanted` bytes before the drive has answered anything.
::testing::AssertionResult keeps_in_flight(std::uint64_t wanted, Faults& faults,
                                           const std::function<void()>& action) {
  std::uint64_t asked = 0;
  std::promise<void> enough;
  faults.on_request([&](aio::Request& request) {
    const std::uint64_t before = std::exchange(asked, asked + request.size);
    if (before < wanted && asked >= wanted) enough.set_value();
    return std::nullopt;
  });
  faults.fall_silent();
  const std::future<void> done = std::async(std::launch::async, action);
  enough.get_future().wait_for(30s);
  faults.heal();
  faults.answer();
  done.wait();
  return ::testing::AssertionResult(asked >= wanted) << "it asked for " << format_size(asked);
}

class InFlight : public ::testing::Test {
 protected:
  TempDir dir;
  Faults faults;
  Bytes bytes = Bytes(64_MiB);
};

TEST_F(InFlight, AStoreUsesAllOfItsStaging) {
  Store store({.paths = {dir.path()}, .durable = false, .io = faults.options()});
  EXPECT_TRUE(keeps_in_flight(64_MiB, faults, [&] { store.put("t", view_of(bytes)).wait(); }));
  EXPECT_TRUE(keeps_in_flight(64_MiB, faults, [&] { store.get("t", view_of(bytes)).wait(); }));
}

TEST_F(InFlight, ReadingAheadIsNotBoundByStaging) {
  Store store({.paths = {dir.path()}, .memory = 64_MiB, .durable = false, .io = faults.options()});
  put(store, "t", Bytes(40_MiB));
  EXPECT_TRUE(keeps_in_flight(32_MiB, faults, [&] { store.prefetch("t"); }));
}

TEST_F(InFlight, PlainFilesUseHalfOfTheBudget) {
  FileIo files(64_MiB, faults.options());
  const fs::path file = dir.path() / "file";
  EXPECT_TRUE(keeps_in_flight(32_MiB, faults,
                              [&] { files.write(file, 0, bytes.data(), bytes.size()).wait(); }));
  EXPECT_TRUE(keeps_in_flight(32_MiB, faults,
                              [&] { files.read(file, 0, bytes.data(), bytes.size()).wait(); }));
}

TEST_F(InFlight, AStepOverStateThatDwarfsTheCacheGetsAQuarterOfTheBudget) {
  OptimizerSwapper swapper({.paths = {dir.path()}, .memory = 128_MiB, .io = faults.options()},
                           AdamW{});
  swapper.declare("idle", DType::bf16, {1'000'000'000});
  const TensorView weights{bytes.data(), DType::bf16, {12'000'000}};
  swapper.add("trained", weights);
  swapper.set_gradient("trained", {&bytes[32_MiB], DType::bf16, weights.shape});
  EXPECT_TRUE(keeps_in_flight(30_MiB, faults, [&] { swapper.step(); }));
}

class GpuInFlight : public EachGpu {};

TEST_P(GpuInFlight, AllOfTheRingIsUsed) {
  Faults faults;
  Store store({.paths = {dir.path()}, .durable = false, .io = faults.options(io())});
  const Array array = upload(Bytes(64_MiB));
  EXPECT_TRUE(keeps_in_flight(64_MiB, faults, [&] { store.put("t", array.view).wait(); }));
  EXPECT_TRUE(keeps_in_flight(64_MiB, faults, [&] { store.get("t", array.view).wait(); }));
}

TEST_P(GpuInFlight, GpusThatAreNotUsedTakeNothingAndTheOthersShareEqually) {
  if (gpu->runtime()->count() < 2) GTEST_SKIP() << "this needs two GPUs";
  const auto last_has = [&](std::uint64_t ring, const std::vector<int>& used) {
    Faults faults;
    FileIo files(64_MiB, faults.options(io()));
    Array array;
    const auto write = [&](std::size_t size) {
      files.write(dir / "file", 0, array.view.data, size, array.view.place).wait();
    };
    for (const int index : used) {
      array = upload(Bytes(32_MiB), index);
      write(4_KiB);
    }
    return keeps_in_flight(ring, faults, [&] { write(32_MiB); });
  };
  EXPECT_TRUE(last_has(24_MiB, {0}));
  EXPECT_TRUE(last_has(12_MiB, {0, 1}));
  EXPECT_TRUE(last_has(12_MiB, {0, 1, 0}));
}

INSTANTIATE_TEST_SUITE_P(Gpus, GpuInFlight, all_gpus(), name_of_param);

}  // namespace
}  // namespace swapline::testing
