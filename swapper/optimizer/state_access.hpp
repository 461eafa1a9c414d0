#pragma once

#include <span>

#include "swapper/optimizer/workspace.hpp"

namespace swapline::optimizer {

/// Copies state fields to or from the caller's memory. Constructing it checks the request.
class StateAccess {
 public:
  StateAccess(Context& context, Cache& cache, std::span<const StateItem> items);

  void read();
  void write();

 private:
  std::size_t array_of(const Touch& touch) const {
    return context_.layout.array_of(touch, items_[touch.tag].field);
  }
  aio::Task read_tile(const std::vector<Touch>& touches);
  aio::Task write_tile(const std::vector<Touch>& touches);

  float* in_item(const Touch& touch) const {
    return items_[touch.tag].values.data() + touch.position;
  }
  const Tile& tile_at(std::size_t index) const { return *tiles_[index].front().segment.tile; }

  Context& context_;
  Cache& cache_;
  std::span<const StateItem> items_;
  std::vector<std::vector<Touch>> tiles_;
};

}  // namespace swapline::optimizer
