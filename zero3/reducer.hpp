#pragma once

#include <array>

#include "zero3/rank.hpp"

namespace swapline::zero3 {

/// Sums the ranks' gradients, a bucket at a time, and gives each rank's stretch to its swapper.
/// Small layers share a bucket, and a large one takes several.
class Reducer {
 public:
  explicit Reducer(Rank& rank);

  /// Starts a pass over these layers. With `update`, a partition's begins after its last use.
  void begin(const std::vector<std::size_t>& layers, bool update);

  /// Where a layer writes its gradients: one slot is written while the other is reduced.
  std::vector<TensorView> views(std::size_t layer, std::size_t slot) const;
  /// Collective. `present` says which of the layer's parameters have a gradient on this rank.
  void reduce(std::size_t layer, std::size_t slot, const std::vector<char>& present);

 private:
  struct Entry {
    std::size_t partition;
    Range piece;           // Of every rank's stretch.
    std::uint64_t offset;  // In each rank's part of the bucket.
    std::size_t flags;     // Where its members begin in `present_`.
    bool is_final;
  };

  void add_to_buckets(std::size_t index, Pointer gradient, const std::vector<char>& present,
                      bool is_final);
  void flush();

  Rank& rank_;
  DType dtype_;
  std::array<Buffer, 2> slots_;
  std::vector<std::size_t> uses_left_;  // Of each partition in this pass, if it updates.

  Buffer bucket_;
  std::uint64_t capacity_ = 0;  // These count the elements of one rank's part.
  std::uint64_t used_ = 0;
  std::uint64_t left_ = 0;  // In this pass, from the start of this bucket.
  std::vector<Entry> entries_;
  std::vector<char> present_;
};

}  // namespace swapline::zero3
