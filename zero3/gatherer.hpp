#pragma once

#include <array>

#include "zero3/rank.hpp"

namespace swapline::zero3 {

/// Brings whole layers to where they run: one in use, and one on its way.
class Gatherer {
 public:
  struct Gathered {
    std::vector<ConstTensorView> weights;
    std::vector<float> scales;
  };

  explicit Gatherer(Rank& rank);

  /// Collective. It replaces what that slot held.
  void gather(std::size_t layer, std::size_t slot);
  const Gathered& in(std::size_t slot) const { return slots_.at(slot).gathered; }

 private:
  struct Slot {
    Buffer buffer;
    Gathered gathered;
  };

  Pointer gather_partition(std::size_t index, Pointer room);

  Rank& rank_;
  bool uses_shards_;  // The layers can read the shards themselves.
  std::array<Slot, 2> slots_;
  Buffer wire_;  // Only if the ranks cannot send from the device.
};

}  // namespace swapline::zero3
