#pragma once

#include <optional>

#include "swapper/optimizer/layout.hpp"
#include "swapper/store/manifest.hpp"

// The optimizer's section of a manifest; see docs/format.md.
namespace swapline::optimizer {

struct LossScale {
  double value = 1;
  std::uint64_t clean_steps = 0;  // Since it last changed.
};

struct SavedState {
  Layout layout;
  std::optional<LossScale> loss_scale{};
  std::uint64_t stale_tiles = 0;
};

void add_section(store::Manifest& manifest, const Layout& layout,
                 const std::optional<LossScale>& loss_scale);
bool has_section(const store::Manifest& manifest);

/// An empty layout if the manifest has no such section.
SavedState read_section(const store::Manifest& manifest);

}  // namespace swapline::optimizer
