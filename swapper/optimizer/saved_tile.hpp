#pragma once

#include <span>

#include "swapper/optimizer/saved_store.hpp"

// Reads the current values of one tile of a store that is not open for writing.
namespace swapline::optimizer {

/// Throws unless the part of `item` that falls on `touch` can be read.
void check_request(const SavedStore& store, const Touch& touch, const FieldRead& item);

/// The touches lie in one tile, and each one's tag is the index of its item.
aio::Task read_saved_tile(SavedStore& store, const std::vector<Touch>& touches,
                          std::span<const FieldRead> items);

}  // namespace swapline::optimizer
