// Faults that users of other offloaders have met, and that no other test rules out by name.

#include <array>

#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

using FieldCases = SwapperTest;

TEST_F(FieldCases, AnOddLayerAndEveryMemberOfACrowdedTileAccumulateAsInRam) {
  open();
  std::vector<RamParameter> ram;
  for (std::size_t index = 0; index < 300; ++index) {
    const std::size_t count = index == 150 ? 1001 * 1001 : 1 + index % 70;
    ram.push_back({DType::bf16, DType::bf16, count, 0, add(std::to_string(index), count)});
  }
  std::uint64_t seed = 0;
  for (int step = 0; step < 4; ++step) {
    for (int batch = 0; batch < 3; ++batch) {
      for (std::size_t index = ram.size(); index-- > 0;) {
        const Bytes gradient = narrowed(random_floats(ram[index].count, ++seed), DType::bf16);
        ram[index].accumulate(gradient, DType::bf16, 0);
        swapper->accumulate_gradient(std::to_string(index),
                                     {gradient.data(), DType::bf16, {ram[index].count}});
      }
    }
    EXPECT_EQ(swapper->step().grad_norm, step_in_ram(ram, {AdamW{}}, {}).grad_norm);
  }
  for (std::size_t index = 0; index < ram.size(); ++index)
    ASSERT_TRUE(same(weights[std::to_string(index)], ram[index].weights)) << index;
}

TEST_F(FieldCases, UnnamedPartitionsGoStraightToDiskAndNewProcessesFindThemWithoutGrowth) {
  constexpr std::size_t count = 600'000;
  const Bytes values = narrowed(random_floats(count, 1), DType::bf16);
  const ConstTensorView view{values.data(), DType::bf16, {count}};
  std::vector<RamParameter> ram = {{DType::bf16, DType::bf16, count, 0, values}};
  const auto continue_run = [&] {
    const std::vector<FlatMember> members(2, {{nullptr, DType::bf16, {count / 2}}});
    const SwapId id = open().add_flat_partition(0, members);
    if (!swapper->resume()) swapper->write_weights(id, view);
    swapper->accumulate_gradient(id, view);
    swapper->step();
    swapper->checkpoint().wait();
    Bytes stored(values.size());
    swapper->read_weights(id, {stored.data(), DType::bf16, {count}}).wait();
    EXPECT_TRUE(same(stored, ram[0].weights));
    swapper->close();
  };
  for (int run = 0; run < 12; ++run) {
    ram[0].gradient = values;
    step_in_ram(ram, {AdamW{}}, {});
    in_child(continue_run);
    EXPECT_LE(names_in(dir.path()).size(), 4);
    EXPECT_LT(fs::file_size(dir / "swapline.data"), 3 * count * 18) << "in run " << run;
  }
}

TEST_F(FieldCases, WaitingWithNothingPendingReturns) {
  Transfer().wait();
  open().tensors().wait_all();
  add("w", 10);
  EXPECT_EQ(swapper->step().grad_norm, 0);
  const Transfer saving = swapper->checkpoint();
  saving.wait();
  saving.wait();
  EXPECT_TRUE(saving.done());
}

TEST_F(FieldCases, TheByteCountersAreWhatTheBackendWasHanded) {
  std::array<std::uint64_t, 2> handed{};
  faults.on_request([&](aio::Request& request) {
    handed.at(request.direction == Direction::read ? 0 : 1) += request.size;
    return std::nullopt;
  });
  open();
  add("frozen", 100'001);
  add("w", 500'001);
  for (int round = 0; round < 3; ++round) {
    train("w", 2);
    swapper->checkpoint().wait();
  }
  EXPECT_EQ(swapper->stats().bytes_read, handed[0]);
  EXPECT_EQ(swapper->stats().bytes_written, handed[1]);
  EXPECT_GT(handed[0], 12 * 500'001);
  swapper.reset();
}

}  // namespace
}  // namespace swapline::testing
