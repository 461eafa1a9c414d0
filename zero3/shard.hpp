#pragma once

#include "zero3/memory.hpp"
#include "zero3/plan.hpp"

namespace swapline::zero3 {

/// This rank's stretch of a partition, as a flat partition of the swapper.
class Shard {
 public:
  /// Without a `home`, the weights live in the store.
  Shard(const Partition& partition, OptimizerSwapper& swapper, const Memory& memory,
        std::optional<Place> home, DType gradient_type, unsigned rank);

  /// Fills host memory with a member's elements from the flat index `first`.
  using Source = std::function<void(std::uint64_t first, const TensorView& out)>;
  void fill(const Member& member, const Source& source);
  void initialize();

  /// Waits for their update. Null if they are in the store.
  Pointer weights() const;
  void copy_weights(Pointer to) const;

  /// Adds the elements `range` of the partition's gradient, which lie in this rank's stretch, for
  /// the members that are marked as having one.
  void add_gradient(Range range, const TensorView& values, std::span<const char> present);

  const SwapId& id() const { return id_; }

 private:
  SwapId add_members(bool stored, DType gradient_type, unsigned rank) const;

  const Partition& partition_;
  OptimizerSwapper& swapper_;
  const Memory& memory_;
  Buffer weights_;
  SwapId id_;
};

}  // namespace swapline::zero3
