#pragma once

#include <cstdint>

namespace swapline {

/// The unit of direct I/O, of the pool and of disk allocation. No drive needs a larger one.
inline constexpr std::uint64_t block_bytes = 4096;

enum class Direction : std::uint8_t { read, write };  // As seen from the disk.

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit = block_bytes) {
  return value / unit * unit;
}

constexpr std::uint64_t divide_up(std::uint64_t value, std::uint64_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit = block_bytes) {
  return divide_up(value, unit) * unit;
}

inline bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % block_bytes == 0;
}

}  // namespace swapline
