#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "aio/alignment.hpp"
#include "aio/pool.hpp"
#include "swapline/rule.hpp"
#include "swapline/tensor.hpp"
#include "swapper/optimizer/exact_sum.hpp"
#include "swapper/rules/compact.hpp"
#include "swapper/store/extent.hpp"

namespace swapline::optimizer {

/// Parameters are cut at multiples of this, which is also the span of a norm's partial sums.
inline constexpr std::uint32_t cut_alignment = 1024;
inline constexpr std::uint32_t largest_tile = 1U << 22U;
inline constexpr unsigned longest_log = 16;

/// The part of one parameter that lies in one tile.
struct Segment {
  std::size_t parameter;
  std::uint64_t first;   // Within the parameter.
  std::uint32_t offset;  // Within the tile.
  std::uint32_t count;
  std::uint64_t digest = 0;  // Of the weights that its master rounds to; see `digest_of`.
  bool has_sum = false;      // Something has been accumulated into it since the last step.
};

/// A step that has been applied since the tile's snapshot.
struct LogEntry {
  store::ExtentRef gradient;
  float gradient_scale = 1;
  std::vector<std::shared_ptr<const RuleScalars>> scalars{};  // Null if a segment sat it out.
};

/// One of a tile's arrays: on disk, in the pool, in both, or in neither while it is still blank.
struct Page {
  store::ExtentRef extent;
  aio::Lease memory{};
  bool loaded = false;  // `memory` holds the current value.
  bool dirty = false;   // And the disk does not.

  bool is_blank() const { return !extent && !loaded; }
};

/// What the parameters in one tile have in common.
struct TileFormat {
  std::size_t group;
  DType weights;
  DType gradient;
  bool stored;  // The weights live in the store, not in the caller's memory.
  bool compact = false;

  auto operator<=>(const TileFormat&) const = default;
};

struct GradientNorm {
  ExactSum squares{};
  std::optional<std::size_t> non_finite_parameter{};

  void add(const GradientNorm& other) {
    squares.add(other.squares);
    if (!other.non_finite_parameter) return;
    non_finite_parameter =
        std::min(*other.non_finite_parameter, non_finite_parameter.value_or(SIZE_MAX));
  }
};

/// The unit of I/O and of work. Its arrays all have `count` elements, padding included.
struct Tile {
  TileFormat format;
  bool has_master;
  std::size_t field_count;
  std::uint32_t count = 0;
  std::vector<Segment> segments{};

  /// The master, if any, and the rule's fields. On disk the current value is `log` applied to the
  /// extent; in memory the log has been applied already.
  Page state{};
  std::vector<LogEntry> log{};
  unsigned log_room = 0;  // Entries until the next snapshot.

  /// Stored weights. For the caller's weights, a copy that a checkpoint had to save, if it did.
  Page weights{};
  std::uint64_t saved_digest = 0;  // Of that copy.
  bool weights_edited = false;     // Stored weights may differ from what the master rounds to.

  Page gradient{};  // The accumulated gradient.
  GradientNorm spilled_norm{};
  std::uint64_t last_step = 0;

  std::uint64_t turn = UINT64_MAX;  // When the caller last asked for its weights, in its pass.

  /// Segments start at multiples of this.
  std::uint32_t alignment() const { return format.compact ? rules::compact_group : 16; }
  /// In compact state, a correction to the weights stands in for the master.
  bool has_correction() const { return format.compact && format.weights == DType::bf16; }
  std::size_t first_field() const { return has_master || has_correction() ? 1 : 0; }
  std::size_t state_arrays() const { return first_field() + field_count; }
  std::size_t state_bytes(std::uint64_t elements) const {
    if (!format.compact) return state_arrays() * elements * sizeof(float);
    return state_arrays() * elements +
           field_count * divide_up(elements, rules::compact_group) * sizeof(rules::GroupRange);
  }
  std::size_t state_bytes() const { return state_bytes(count); }
  std::size_t weight_bytes(std::uint64_t elements) const {
    return bytes_of(format.weights, elements);
  }
  std::size_t gradient_bytes(std::uint64_t elements) const {
    return bytes_of(format.gradient, elements);
  }
  std::size_t weight_bytes() const { return weight_bytes(count); }
  std::size_t gradient_bytes() const { return gradient_bytes(count); }

  /// In the order in which a manifest lists them.
  std::vector<store::ExtentRef> saved_extents() const {
    std::vector<store::ExtentRef> extents;
    if (state.extent) extents.push_back(state.extent);
    if (weights.extent) extents.push_back(weights.extent);
    for (const LogEntry& entry : log) extents.push_back(entry.gradient);
    return extents;
  }
};

}  // namespace swapline::optimizer
