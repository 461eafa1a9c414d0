#pragma once

#include <cstddef>
#include <cstdint>

namespace swapline::store {

/// XXH3, 64 bits, seed 0.
std::uint64_t checksum_of(const void* data, std::size_t size);

}  // namespace swapline::store
