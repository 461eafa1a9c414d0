#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "swapline/place.hpp"

namespace swapline {

/// Element types. The numbers are part of the file format.
enum class DType : std::uint8_t {
  f32 = 0,
  bf16 = 1,
  f16 = 2,
  f8_e4m3 = 3,  // torch.float8_e4m3fn
  f64 = 4,
  boolean = 5,
  u8 = 6,
  i8 = 7,
  u16 = 8,
  i16 = 9,
  u32 = 10,
  i32 = 11,
  u64 = 12,
  i64 = 13,
  c64 = 14,
  c128 = 15,
  f8_e5m2 = 16,
  f8_e4m3_fnuz = 17,
  f8_e5m2_fnuz = 18,
  f8_e8m0 = 19,
  f6_e2m3 = 20,
  f6_e3m2 = 21,
  f4 = 22,
};
inline constexpr unsigned dtype_count = 23;

std::string_view name_of(DType dtype);
DType dtype_named(std::string_view name);
unsigned bits_of(DType dtype);

/// Empty for a scalar.
using Shape = std::vector<std::uint64_t>;

inline constexpr std::size_t most_dimensions = 64;
inline constexpr std::uint64_t most_elements = 1ULL << 48U;

/// Throws for a shape past the limits above.
std::uint64_t count_of(const Shape& shape);
std::uint64_t bytes_of(DType dtype, std::uint64_t count);

/// "bf16[768, 3072]".
std::string describe(DType dtype, const Shape& shape);

/// Contiguous, row-major memory that the caller owns.
template <class Pointee>
struct BasicTensorView {
  Pointee* data = nullptr;
  DType dtype = DType::f32;
  Shape shape{};
  Place place{};

  std::uint64_t count() const { return count_of(shape); }
  std::uint64_t bytes() const { return bytes_of(dtype, count()); }

  // NOLINTNEXTLINE(google-explicit-constructor): converts as a pointer does.
  operator BasicTensorView<const void>() const { return {data, dtype, shape, place}; }
};

using TensorView = BasicTensorView<void>;
using ConstTensorView = BasicTensorView<const void>;

inline TensorView view_of(std::span<float> values) {
  return {values.data(), DType::f32, {values.size()}};
}

/// Converts host memory between f32, bf16, f16 and f8_e4m3, rounding to nearest even. NaN stays
/// NaN. Infinity and overflow give infinity, or NaN in f8_e4m3, which has no infinity.
void convert(const ConstTensorView& from, const TensorView& to);

}  // namespace swapline
