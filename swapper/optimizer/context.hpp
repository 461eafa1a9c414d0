#pragma once

#include <functional>
#include <memory>

#include "swapline/optimizer.hpp"
#include "swapper/optimizer/layout.hpp"
#include "swapper/optimizer/schedule.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::optimizer {

/// What all parts of the optimizer work on.
class Context {
 public:
  explicit Context(const SwapperOptions& options);

  /// Runs `job(0)` to `job(count - 1)` on the workers, overlapping, and waits. `tile_of` says which
  /// tile a job's error should name.
  void sweep(std::size_t count, const std::function<const Tile&(std::size_t)>& tile_of,
             const std::function<aio::Task(std::size_t)>& job);
  void sweep(const std::vector<Tile*>& tiles, const std::function<aio::Task(Tile&)>& job);

  /// Waits for the store's transfers, and for all work on the GPUs that hold weights.
  void quiesce();

  /// Steps from one snapshot of `tile` to the next.
  unsigned log_length(const Tile& tile) const;
  /// Room for a log that starts out of turn, varied so that each step snapshots as many tiles.
  unsigned staggered_log_room(const Tile& tile);

  /// Call it once for each parameter.
  void widen_staging_for(const Parameter& added);

  /// The most elements to put into one tile with `parameter`.
  std::uint32_t tile_capacity(const Parameter& parameter) const;
  /// These throw unless the budget can work on the tile, or on those that the parameter would get.
  void require_room_for(const Tile& tile) const;
  void require_room_for(const Parameter& parameter) const;

  /// Drops all tiles, with their state, and gives every parameter blank ones.
  void cut_anew();

  bool is_durable() const { return volume.history.is_durable(); }

  const std::shared_ptr<store::TensorStore> tensors;
  store::Volume& volume;
  aio::Engine& engine;
  const bool compacts;
  Layout layout;
  std::vector<int> gpus;  // Those that hold weights.
  Schedule schedule;

 private:
  std::uint64_t workspace_bytes(const Tile& tile) const;

  std::uint64_t state_bytes_ = 0;
  std::uint64_t tile_elements_;
  unsigned log_length_;
  std::array<unsigned, 2> stagger_{};  // For tiles on disk and cached ones, whose costs differ.
};

}  // namespace swapline::optimizer
