#pragma once

#include "swapline/inspect.hpp"
#include "tests/optimizer/fixture.hpp"
#include "tests/support/rank_threads.hpp"

namespace swapline::testing {

/// Trains one parameter, "w", in slices, up to each of `steps`, and names a checkpoint after each.
/// Returns the whole weights. They are the same for any number of ranks.
inline Bytes train_job(const std::vector<fs::path>& paths, unsigned rank_count,
                       const std::vector<std::uint64_t>& steps) {
  constexpr std::size_t count = 300'001;
  Bytes whole = narrowed(random_floats(count, 1), DType::bf16);
  run_as_ranks(rank_count, [&](const Ranks& ranks) {
    SwapperOptions options{.paths = paths, .memory = 4_MiB, .durable = true};
    if (rank_count > 1) options.ranks = ranks;
    OptimizerSwapper swapper(options, AdamW{});
    const std::size_t first = count * ranks.rank / ranks.count;
    const std::size_t own = count * (ranks.rank + 1) / ranks.count - first;
    swapper.add("w", {&whole[2 * first], DType::bf16, {own}}, {.slice = SliceOf{{count}, first}});
    swapper.resume();
    for (const std::uint64_t step : steps) {
      while (swapper.steps_done() < step) {
        Bytes gradient = narrowed(random_floats(count, swapper.steps_done() + 2), DType::bf16);
        swapper.set_gradient("w", {&gradient[2 * first], DType::bf16, {own}});
        swapper.step();
      }
      swapper.checkpoint({.name = "at " + std::to_string(step)}).wait();
    }
  });
  return whole;
}

}  // namespace swapline::testing
