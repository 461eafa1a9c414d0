#pragma once

#include "swapper/optimizer/layout.hpp"

namespace swapline::optimizer {

/// Throws `layout_mismatch`, naming the first difference, unless `current` can take over `saved`.
void require_same_layout(const Layout& saved, const Layout& current);

/// Gives `current` the tiles, step counts and scales of `saved`, which passed the check above.
void take_over(Layout saved, Layout& current);

}  // namespace swapline::optimizer
