#include "swapper/safetensors/selection.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"

namespace swapline::safetensors {
namespace {

Range chunk_of(std::uint64_t total, const Share& share) {
  const std::uint64_t each = divide_up(total, share.world_size);
  const std::uint64_t first = std::min(total, each * share.rank);
  return {first, std::min(each, total - first)};
}

/// The rank's heads of each part, as ranges of a dimension of `extent`.
std::vector<Range> heads_of(std::uint64_t extent, const Share& share) {
  const std::vector<std::uint64_t>& parts = share.split.heads;
  const std::uint64_t ranks = share.world_size;
  std::uint64_t total = 0;
  for (const std::uint64_t heads : parts) total += std::min(heads, extent + 1);
  if (std::ranges::min(parts) == 0 || extent % total != 0) {
    fail(ErrorCode::invalid_argument, "its dimension {} has size {}, which is not {} equal heads",
         share.split.dimension, extent, fmt::join(parts, " + "));
  }
  const std::uint64_t head_size = extent / total;
  std::vector<Range> ranges;
  std::uint64_t start = 0;
  for (const std::uint64_t heads : parts) {
    // Keys and values may be shared, but sharing the largest part would split nothing.
    const bool is_shared = ranks % heads == 0 && heads < std::ranges::max(parts);
    if (heads % ranks != 0 && !is_shared)
      fail(ErrorCode::invalid_argument, "{} heads do not divide among {} ranks", heads, ranks);
    ranges.push_back(
        {(start + heads * share.rank / ranks) * head_size, divide_up(heads, ranks) * head_size});
    start += heads;
  }
  return ranges;
}

}  // namespace

Range Selection::locate(std::uint64_t index) const {
  std::uint64_t per_stride = 0;
  for (const Range& range : ranges) per_stride += range.count;
  std::uint64_t within = index % per_stride;
  const Range* range = ranges.data();
  for (; within >= range->count; ++range) within -= range->count;
  return {index / per_stride * stride + range->first + within, range->count - within};
}

Selection select_range(const Shape& shape, Range range) {
  const std::uint64_t total = count_of(shape);
  if (range.first > total || range.count > total - range.first) {
    fail(ErrorCode::invalid_argument, "{} elements from index {} pass the end of its {}",
         range.count, range.first, total);
  }
  return {{range.count}, {range}, total};
}

Selection select_share(const Shape& shape, const Share& share) {
  if (share.rank >= share.world_size)
    fail(ErrorCode::invalid_argument, "there is no rank {} of {}", share.rank, share.world_size);
  const Split& split = share.split;
  const std::uint64_t total = count_of(shape);
  const auto everything = [&] { return Selection{shape, {{0, total}}, total}; };
  if (split.kind == Split::Kind::whole) return everything();
  if (split.kind == Split::Kind::flat) return select_range(shape, chunk_of(total, share));
  if (split.dimension >= shape.size()) {
    fail(ErrorCode::invalid_argument, "its shape [{}] has no dimension {} to split",
         fmt::join(shape, ", "), split.dimension);
  }
  const std::uint64_t extent = shape[split.dimension];
  const std::uint64_t inner =
      total == 0 ? 0 : count_of(Shape(shape.begin() + split.dimension + 1, shape.end()));
  Selection selection{
      shape, split.heads.empty() ? std::vector{chunk_of(extent, share)} : heads_of(extent, share),
      extent * inner};
  selection.shape[split.dimension] = 0;
  for (Range& range : selection.ranges) {
    selection.shape[split.dimension] += range.count;
    range = {range.first * inner, range.count * inner};
  }
  return selection.shape == shape ? everything() : selection;
}

}  // namespace swapline::safetensors
