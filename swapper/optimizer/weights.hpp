#pragma once

#include "swapper/optimizer/workspace.hpp"

// Moves weights between the model, the master and the disk, outside of steps.
namespace swapline::optimizer {

/// Sets the chosen parameters' weights to their rounded masters.
aio::Task round_masters(Context& context, Cache& cache, Tile& tile, SegmentFilter wanted);

/// Writes the caller's weights to disk, unless the state implies them or they are there already.
aio::Task save_weights(Context& context, Cache& cache, Tile& tile);

/// Undoes `save_weights`, for a tile that has just been read from a checkpoint.
aio::Task restore_weights(Context& context, Cache& cache, Tile& tile);

/// Gives a tile that has no state yet the weights in `array`, which has the tile's padding.
aio::Task replace_weights(Context& context, Cache& cache, Tile& tile, const std::byte* array);

// For weights that live in the store. `locate_stored` checks the request.
std::vector<Touch> locate_stored(Context& context, ParameterRange range,
                                 const ConstTensorView& view, std::uint64_t first);
void write_stored(Cache& cache, const std::vector<Touch>& touches, const ConstTensorView& values);
Transfer read_stored(Context& context, const std::string& id, const std::vector<Touch>& touches,
                     const TensorView& out);

}  // namespace swapline::optimizer
