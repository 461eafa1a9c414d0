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

/// A tile that was newer in its writer's cache has its state marked as dirty.
struct SavedState {
  Layout layout;
  std::optional<LossScale> loss_scale{};
};

void add_section(store::Manifest& manifest, const Layout& layout,
                 const std::optional<LossScale>& loss_scale);
bool has_section(const store::Manifest& manifest);

/// For telling other ranks what is registered, before any of it has state.
std::string encode_registration(const Layout& layout);
Layout decode_registration(const std::string& bytes);

/// An empty layout if the manifest has no such section.
SavedState read_section(const store::Manifest& manifest);

}  // namespace swapline::optimizer
