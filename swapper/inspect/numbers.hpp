#pragma once

#include <cstddef>
#include <span>

#include "swapline/tensor.hpp"

// Elements of any type as plain numbers.
namespace swapline::inspect {

inline constexpr std::size_t number_block = 1024;

/// One, two for a complex type, and none for the packed types that are narrower than a byte.
unsigned numbers_per_element(DType dtype);

/// Gives numbers from the index `first`, at most `number_block` of them, times `scale`.
void widen(DType dtype, float scale, const std::byte* data, std::size_t first,
           std::span<double> out);
/// The same for one number, which keeps all 64 bits of an integer.
long double widen_exactly(DType dtype, float scale, const std::byte* data, std::size_t index);

}  // namespace swapline::inspect
