#pragma once

#include "swapper/inspect/source.hpp"

namespace swapline::inspect {

/// DeepSpeed's raw `.tensor.swp` files as flat tensors, whose IDs are their paths below the target.
/// Null if there are none.
std::unique_ptr<Source> open_swap_files(const Target& target, std::uint64_t memory,
                                        const IoOptions& io);

}  // namespace swapline::inspect
