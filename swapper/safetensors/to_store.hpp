#pragma once

#include "swapper/safetensors/gather.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::safetensors {

struct StoreItem {
  SwapId id;
  std::shared_ptr<const Source> source;
};

/// Passes the items through two windows of `engine`'s pool: one is read while the other is written.
/// The store sees them only at the end, all at once.
void stream_to_store(aio::Engine& engine, Gatherer& gatherer, std::span<const StoreItem> items,
                     store::TensorStore& store, const SafetensorsReader::Poll& poll);

}  // namespace swapline::safetensors
