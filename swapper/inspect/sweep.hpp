#pragma once

#include "swapper/inspect/source.hpp"

namespace swapline::inspect {

/// Fields of one ID, which are read together because they share their tiles.
struct Array {
  struct Column {
    std::string field;
    DType dtype;
    std::size_t tag;  // The caller's.
  };

  std::string id;
  std::uint64_t count;
  std::vector<Column> columns{};
};

/// Consecutive elements of one column, as each source has them.
struct Stretch {
  const Array* array;
  const Array::Column* column;
  std::uint64_t first;
  std::uint64_t count;
  std::array<const std::byte*, 2> data;
};

/// Passes all of `arrays` from one or two sources through buffers of `memory` in all. `visit` runs
/// on this thread, on each column in order, while the next batch is being read.
void sweep(std::span<Source* const> sources, std::span<const Array> arrays, std::uint64_t memory,
           const Settings& settings, const std::function<void(const Stretch&)>& visit);

}  // namespace swapline::inspect
