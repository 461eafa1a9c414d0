#pragma once

#include "zero3/gatherer.hpp"

// A model's weights as safetensors. An f8_e4m3 weight's scale is the tensor of its name + "_scale".
namespace swapline::zero3 {

/// Reads this rank's slices, once it has found every parameter with its shape.
void load_weights(Rank& rank, const std::filesystem::path& path);

/// Collective.
void export_weights(Rank& rank, Gatherer& gatherer, const std::filesystem::path& out,
                    std::uint64_t shard_size);

}  // namespace swapline::zero3
