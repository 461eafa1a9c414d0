#pragma once

#include <vector>

#include "swapline/safetensors.hpp"

namespace swapline::safetensors {

struct Range {
  std::uint64_t first;
  std::uint64_t count;
};

/// Part of a tensor: the same ranges, in rising order, of every `stride` elements.
struct Selection {
  Shape shape;
  std::vector<Range> ranges;
  std::uint64_t stride;

  /// Where the selection's element `index` lies in the tensor, and how many follow it directly.
  Range locate(std::uint64_t index) const;
};

/// These throw if the tensor has no such part.
Selection select_share(const Shape& shape, const Share& share);
Selection select_range(const Shape& shape, Range range);

}  // namespace swapline::safetensors
