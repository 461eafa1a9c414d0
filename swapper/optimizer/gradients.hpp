#pragma once

#include <exception>
#include <vector>

#include "swapper/optimizer/cache.hpp"

namespace swapline::optimizer {

/// The gradients for the next step: lent by the caller, or accumulated in pages.
class Gradients {
 public:
  Gradients(Context& context, Cache& cache) : context_(context), cache_(cache) {}

  void lend(ParameterRange range, const ConstTensorView& gradient);
  void accumulate(ParameterRange range, const ConstTensorView& gradient, std::uint64_t first);
  void clear();

  /// Throws if an accumulation failed midway.
  void require_complete() const;
  /// The tiles that hold a parameter with a gradient, after that check.
  std::vector<Tile*> active_tiles() const;
  bool has_any(const Tile& tile) const;
  GradientNorm measure(const std::vector<Tile*>& tiles);

 private:
  aio::Task measure_tile(Tile& tile, GradientNorm& norm);

  Context& context_;
  Cache& cache_;
  std::string failure_;
};

}  // namespace swapline::optimizer
