#pragma once

#include <optional>
#include <vector>

#include "tests/support/support.hpp"

namespace swapline::testing {

Bytes narrowed(const std::vector<float>& values, DType dtype);
std::vector<float> widened(const Bytes& bytes, DType dtype);

/// A parameter with all of its state in RAM.
struct RamParameter {
  DType dtype;
  DType gradient_dtype;
  std::size_t count;
  std::size_t group;
  Bytes weights;
  float scale = 1;
  std::uint64_t steps = 0;
  std::vector<float> master{};
  std::vector<std::vector<float>> fields{};
  std::optional<Bytes> gradient{};

  void accumulate(const Bytes& values, DType type, std::size_t first);
};

/// One step of `rules` over whole arrays: no tiles, no log, no threads and no vector unit.
StepResult step_in_ram(std::vector<RamParameter>& parameters, const std::vector<Rule>& rules,
                       const StepOptions& options);

std::vector<float> state_of(OptimizerSwapper& swapper, const SwapId& id, const std::string& field);

}  // namespace swapline::testing
