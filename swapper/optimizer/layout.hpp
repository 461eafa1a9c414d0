#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "swapline/swap_info.hpp"
#include "swapper/optimizer/tile.hpp"

namespace swapline::optimizer {

struct Group {
  std::string rule;
  std::vector<std::string> fields;
  bool pure = false;
  const RuleKernel* kernel = nullptr;  // Null if read from disk and not built in.

  static Group of(const RuleKernel& kernel);
};

struct SegmentRef {
  Tile* tile;
  std::uint32_t index;

  Segment& operator*() const { return tile->segments[index]; }
  Segment* operator->() const { return &**this; }
};

/// The fields that every step touches come first, so that they share a cache line.
struct alignas(64) Parameter {
  std::byte* weights = nullptr;
  const std::byte* lent_gradient = nullptr;  // Otherwise it is accumulated.
  Place place{};
  std::uint64_t steps = 0;
  std::size_t group = 0;
  float scale = 1;
  bool has_gradient = false;
  bool stored = false;
  bool compact = false;
  bool update_started = false;  // By `start_update`, in the step under way.
  DType dtype = DType::f32;
  DType gradient_dtype = DType::f32;
  std::uint64_t count = 0;

  std::string id{};
  std::uint64_t offset = 0;  // Within its partition.
  Shape shape{};
  SwapKind kind = SwapKind::named;
  std::uint64_t first = 0;  // Within `shape`, for a slice.
  bool is_slice = false;    // Declared as one, so other ranks hold the rest or the same.
  std::string partition{};
  std::vector<std::string> aliases{};
  std::vector<SegmentRef> segments{};

  bool is_trainable() const;
  bool has_master() const { return is_trainable() && dtype != DType::f32 && !compact; }
};

/// Consecutive parameters: one, or the members of a flat partition.
struct ParameterRange {
  std::size_t first;
  std::size_t count;
};

/// Where part of a caller's array falls within a segment.
struct Touch {
  SegmentRef segment;
  std::uint32_t skip;  // Elements of the segment before it.
  std::uint32_t count;
  std::uint64_t position;  // Elements of the caller's array before it.
  std::size_t tag = 0;

  std::uint32_t offset() const { return segment->offset + skip; }
};

/// The registered parameters, and the tiles that they are cut into. It does no I/O.
class Layout {
 public:
  std::vector<Group> groups;
  std::vector<Parameter> parameters;
  std::deque<Tile> tiles;

  /// These throw if an ID is taken. `append` indexes the parameter, but gives it no tiles.
  void require_unused(const std::string& id) const;
  void append(Parameter parameter);
  void add_alias(std::size_t parameter, const std::string& id);

  /// Gives a parameter tiles of up to `capacity` elements. Small ones share tiles until `seal`.
  void cut_into_tiles(std::size_t parameter, std::uint32_t capacity);
  void seal() { open_tiles_.clear(); }
  Tile empty_tile(const Parameter& like) const;
  Tile& add_tile(const Parameter& like) { return tiles.emplace_back(empty_tile(like)); }
  void add_segment(Tile& tile, std::size_t parameter, std::uint64_t first, std::uint32_t count);

  ParameterRange find(const std::string& id) const;  // Throws `unknown_id`.
  bool contains(const std::string& id) const { return index_.contains(id); }
  std::span<Parameter> operator[](ParameterRange range) {
    return std::span(parameters).subspan(range.first, range.count);
  }
  std::uint64_t count_of(ParameterRange range) const;

  /// Where `count` elements from `first` fall. Throws if they pass the end.
  std::vector<Touch> locate(ParameterRange range, std::uint64_t first, std::uint64_t count) const;

  SwapInfo info(const std::string& id) const;
  SwapInfo info_of(const Parameter& parameter) const;
  /// Which of a tile's state arrays holds `field`. Throws, naming the parameter, if none does.
  std::size_t array_of(const Touch& touch, const std::string& field) const;
  /// The tiles of these parameters, each once.
  std::vector<Tile*> tiles_of(ParameterRange range) const;

  /// Makes `error` name the parameters of `tile`.
  Error about(const Tile& tile, const Error& error) const;

 private:
  std::unordered_map<std::string, ParameterRange> index_;
  mutable std::size_t last_found_ = 0;
  std::map<TileFormat, Tile*> open_tiles_;
};

/// Gathers touches by tile, in order of first appearance.
std::vector<std::vector<Touch>> by_tile(const std::vector<Touch>& touches);

}  // namespace swapline::optimizer
