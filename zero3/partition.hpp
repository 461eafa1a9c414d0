#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "swapline/zero3.hpp"

namespace swapline::zero3 {

/// One layer's parameters, end to end, as a flat partition of the swapper.
class Partition {
 public:
  Partition(OptimizerSwapper& swapper, const Layer& layer, DType dtype, Placement placement);

  void initialize(const Layer& layer);

  std::size_t bytes() const { return bytes_of(dtype_, count_); }

  /// Starts to bring the weights to the host, and says where they will be: in the partition's own
  /// memory, or in `buffer`.
  std::byte* gather(std::vector<std::byte>& buffer, Transfer& arrived);

  void add_gradient(const std::byte* flat);

  /// One view for each parameter, into a flat array.
  std::vector<TensorView> views_into(std::byte* flat) const;

 private:
  OptimizerSwapper* swapper_;
  DType dtype_;
  bool on_host_;
  std::vector<Shape> shapes_;
  std::uint64_t count_ = 0;
  std::vector<std::byte> weights_;
  std::optional<SwapId> id_;  // None for a layer without parameters.
};

}  // namespace swapline::zero3
