#pragma once

#include "swapper/optimizer/layout.hpp"

namespace swapline::optimizer {

/// Throws `layout_mismatch`, naming the first difference, unless `current` can take over `saved`.
void require_same_layout(const Layout& saved, const Layout& current);

/// The part of that check which concerns the rules.
void require_same_groups(const Layout& saved, const Layout& current);

bool has_same_state_kind(const Layout& saved, const Layout& current);

/// Gives `current` the tiles, step counts and scales of `saved`, which passed the checks above.
void take_over(Layout saved, Layout& current);

}  // namespace swapline::optimizer
