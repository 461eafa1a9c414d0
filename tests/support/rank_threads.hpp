#pragma once

#include <functional>
#include <stdexcept>

#include "swapline/optimizer.hpp"

namespace swapline::testing {

/// Thrown by `all_gather` once another rank has ended.
struct PeerGone : std::runtime_error {
  PeerGone() : std::runtime_error("another rank has ended") {}
};

/// Runs `body` as each rank of a job, on a thread each. Throws what one of them threw, unless that
/// is `PeerGone`.
void run_as_ranks(unsigned count, const std::function<void(const Ranks&)>& body);

}  // namespace swapline::testing
