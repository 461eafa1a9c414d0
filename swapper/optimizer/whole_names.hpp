#pragma once

#include <string>
#include <vector>

#include "swapper/optimizer/layout.hpp"

namespace swapline::optimizer {

/// For each rank and each of its parameters, the name of the whole that it is part of. A name does
/// not depend on the number of ranks, and is empty for an unnamed parameter without elements.
///
/// A given name stays. Unnamed parameters are counted in order: "group0/param3". If several ranks
/// have one ID and do not declare it a slice, nothing says how it fits together, so each rank's is
/// a whole of its own: "rank-1/ID".
std::vector<std::vector<std::string>> whole_names(const std::vector<const Layout*>& ranks);

std::string rank_prefix(std::size_t rank);

}  // namespace swapline::optimizer
