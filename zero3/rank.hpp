#pragma once

#include <deque>

#include "zero3/shard.hpp"

namespace swapline::zero3 {

/// What one rank holds of a model, and the means to reach the rest.
struct Rank {
  Rank(const DriverOptions& given, const std::vector<Rule>& rules,
       const std::vector<Layer>& layers);

  bool is_alone() const { return plan.ranks == 1; }
  /// Where tensors must lie to be sent.
  Place wire() const { return is_alone() ? options.device : peers.place(); }

  const DriverOptions options;
  Collectives& peers;
  const Plan plan;
  const Memory memory;
  std::deque<Shard> shards;  // One for each partition. The swapper writes to them until it is gone.
  OptimizerSwapper swapper;
};

}  // namespace swapline::zero3
