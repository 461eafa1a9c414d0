#pragma once

#include <span>

#include "swapper/optimizer/saved_store.hpp"

// Reads the current values of one tile of a store that is not open for writing.
namespace swapline::optimizer {

/// Whether a field of this tile needs weights that only the writer has.
bool lacks_weights(const SavedStore& store, const Tile& tile, const std::string& field);
/// Whether it needs a log to be replayed by a rule that this program does not have.
bool lacks_rule(const SavedStore& store, const Tile& tile, const std::string& field);

/// Throws unless the part of `item` that falls on `touch` can be read.
void check_request(const SavedStore& store, const Touch& touch, const FieldRead& item);

/// The touches lie in one tile, and each one's tag is the index of its item.
aio::Task read_saved_tile(SavedStore& store, const std::vector<Touch>& touches,
                          std::span<const FieldRead> items);

}  // namespace swapline::optimizer
