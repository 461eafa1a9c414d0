#pragma once

#include <string_view>
#include <vector>

#include "swapline/dispatch.hpp"

namespace swapline::rules {

using detail::VectorTarget;

/// Those that this CPU has, narrowest first. All of them give the same bits.
std::vector<VectorTarget> supported_targets();
std::string_view name_of(VectorTarget target);

/// The widest, unless a test or a benchmark has chosen another for the process.
VectorTarget current_target();
void choose_target(VectorTarget target);

template <class Function>
Function* for_this_cpu(const detail::PerTarget<Function>& variants) {
  return variants[static_cast<std::size_t>(current_target())];
}

}  // namespace swapline::rules
