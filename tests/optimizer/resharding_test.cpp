// Jobs that use the swapper directly, as PyTorch's do, continue on other numbers of ranks.

#include <cstring>
#include <numeric>

#include "tests/optimizer/custom_rules.hpp"
#include "tests/optimizer/reference.hpp"
#include "tests/support/rank_threads.hpp"

namespace swapline::testing {
namespace {

enum class Style { end_to_end, each_sliced, undeclared };

/// Trains unnamed parameters of these sizes up to a step, checks them against RAM, and saves.
class Resharding : public ::testing::Test {
 protected:
  void train(unsigned count, Style style, std::uint64_t last) {
    run_as_ranks(count, [&](const Ranks& ranks) {
      std::vector<RamParameter> ram;
      std::vector<Bytes> weights;
      for (const std::size_t size : sizes) {
        ram.push_back({DType::bf16, DType::bf16, size, 0,
                       narrowed(random_floats(size, ram.size()), DType::bf16)});
        weights.push_back(ram.back().weights);
      }
      OptimizerSwapper swapper({.paths = {dir / "a", dir / "b"},
                                .memory = 4_MiB,
                                .durable = true,
                                .ranks = ranks,
                                .tile_elements = 2048},
                               rule);
      const std::vector<Part> parts = add(swapper, weights, style, ranks);
      if (const auto resumed = swapper.resume()) {
        EXPECT_EQ(resumed->extra,
                  std::to_string(ranks.rank < resumed->saved_ranks ? ranks.rank : 0));
      }
      for (std::uint64_t step = 0; step < last; ++step) {
        for (RamParameter& one : ram)
          one.gradient = narrowed(random_floats(one.count, 100 + step), DType::bf16);
        if (step >= swapper.steps_done()) {
          for (const Part& part : parts)
            swapper.set_gradient(part.id, part.within(*ram[part.index].gradient));
          swapper.step();
          swapper.checkpoint({.extra = std::to_string(ranks.rank)}).wait();
        }
        step_in_ram(ram, {rule}, {});
      }
      for (const Part& part : parts) {
        EXPECT_EQ(std::memcmp(part.within(weights[part.index]).data,
                              part.within(ram[part.index].weights).data, 2 * part.count),
                  0);
      }
    });
  }

  TempDir dir;
  Rule rule = RmsProp{0.01};
  std::vector<std::size_t> sizes = {5000, 3, 5000, 7001};

 private:
  struct Part {
    std::size_t index;
    std::uint64_t first;
    std::uint64_t count;
    SwapId id = "none";

    TensorView within(Bytes& whole) const {
      return {whole.data() + 2 * first, DType::bf16, {count}};
    }
  };

  std::vector<Part> add(OptimizerSwapper& swapper, std::vector<Bytes>& weights, Style style,
                        const Ranks& ranks) const {
    const std::uint64_t total = std::accumulate(sizes.begin(), sizes.end(), 0UL);
    std::vector<Part> parts;
    std::vector<FlatMember> members;
    for (std::uint64_t index = 0, start = 0; index < sizes.size(); start += sizes[index++]) {
      const auto bound = [&](unsigned at) {
        if (style != Style::end_to_end) return sizes[index] * at / ranks.count;
        return std::clamp(total * at / ranks.count, start, start + sizes[index]) - start;
      };
      Part part{index, bound(ranks.rank), bound(ranks.rank + 1) - bound(ranks.rank)};
      const TensorView view = part.within(weights[index]);
      if (style == Style::end_to_end && part.count == 0) continue;
      if (style == Style::end_to_end)
        members.push_back({view, std::nullopt, Shape{sizes[index]}, part.first});
      if (style == Style::each_sliced)
        part.id = swapper.add(view, {.slice = SliceOf{{sizes[index]}, part.first}});
      if (style == Style::undeclared) part.id = swapper.add(view);
      parts.push_back(part);
    }
    if (members.empty()) return parts;
    const SwapInfo flat = swapper.info(swapper.add_flat_partition(0, members, ranks.rank));
    for (std::size_t index = 0; index < parts.size(); ++index)
      parts[index].id = flat.members[index].id;
    return parts;
  }
};

TEST_F(Resharding, UnnamedParametersAndAUsersLogsFollowAnyChange) {
  train(1, Style::undeclared, 2);
  train(3, Style::end_to_end, 5);
  train(2, Style::end_to_end, 7);
  train(4, Style::each_sliced, 9);
  train(1, Style::undeclared, 11);
}

TEST_F(Resharding, TheReaderJoinsSlices) {
  rule = AdamW{};
  train(3, Style::end_to_end, 4);
  const StoreReader reader({dir / "a"});
  ASSERT_EQ(reader.list().size(), sizes.size());
  std::vector<RamParameter> ram = {
      {DType::bf16, DType::bf16, 5000, 0, narrowed(random_floats(5000, 2), DType::bf16)}};
  for (int step = 0; step < 4; ++step) {
    ram[0].gradient = narrowed(random_floats(5000, 100 + step), DType::bf16);
    step_in_ram(ram, {rule}, {});
  }
  std::vector<float> values(5000);
  const FieldRead item{"group0/param2", "exp_avg_sq", view_of(values)};
  reader.read({&item, 1});
  EXPECT_TRUE(same(values, ram[0].fields[1]));
}

TEST_F(Resharding, SharesThatWereNeverDeclaredAreRefusedUntilTheyAre) {
  train(2, Style::undeclared, 2);
  EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"2 ranks", "slice"},
                         [&] { train(3, Style::each_sliced, 3); }));
  train(2, Style::each_sliced, 3);
  train(3, Style::each_sliced, 4);
}

TEST_F(Resharding, AnotherModelIsRefusedByName) {
  train(2, Style::end_to_end, 1);
  sizes[3] += 1;
  EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"param3", "7001"},
                         [&] { train(3, Style::end_to_end, 2); }));
  sizes.pop_back();
  EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"param3", "not registered"},
                         [&] { train(3, Style::end_to_end, 2); }));
}

}  // namespace
}  // namespace swapline::testing
