#pragma once

#include <vector>

#include "swapline/zero3.hpp"

namespace swapline::zero3 {

/// A run of elements.
struct Range {
  std::uint64_t first = 0;
  std::uint64_t count = 0;

  std::uint64_t end() const { return first + count; }
  /// Without an overlap it is empty, and lies at the nearer end of this range.
  Range within(Range other) const;
};

struct Member {
  const ParameterSpec* spec;
  Range range;  // In its partition.
  std::vector<std::string> aliases{};
};

/// Parameters of one layer and one type, end to end. Each rank keeps one stretch.
struct Partition {
  std::size_t group;
  DType dtype;
  bool trainable;
  std::vector<Member> members{};
  std::uint64_t count = 0;
  std::uint64_t stretch = 0;
  Range own{};
  std::size_t first_layer = 0;  // Of those that use it.
};

/// What a layer needs.
struct Usage {
  struct Position {
    std::size_t partition;  // An index into `partitions` below.
    std::size_t member;
  };

  std::vector<std::size_t> partitions{};
  std::vector<Position> parameters{};
};

/// How a model is cut into partitions and shared among ranks. It refers to the layers.
struct Plan {
  /// Throws if the model is incomplete.
  Plan(const std::vector<Layer>& model, DType dtype, unsigned rank, unsigned rank_count);

  /// Where each of a layer's partitions begins in a buffer that has room for every rank's stretch,
  /// and at last the buffer's size. With `gradients`, it holds those instead of the weights.
  std::vector<std::size_t> offsets(std::size_t layer, std::optional<DType> gradients = {}) const;
  std::size_t largest_buffer(std::optional<DType> gradients = {}) const;
  const Member& member(std::size_t layer, Usage::Position position) const {
    return partitions[layers[layer].partitions[position.partition]].members[position.member];
  }

  std::vector<Partition> partitions;
  std::vector<Usage> layers;
  unsigned ranks;
  std::string signature;  // Equal on ranks that have declared the same model.
};

}  // namespace swapline::zero3
