#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

// One element's conversion to and from fp32. They use integer operations and selects, which
// vectorise, and behave alike on every CPU. Narrowing rounds to nearest even and yields one NaN.
namespace swapline::rules {

inline constexpr std::uint32_t f32_infinity = 0x7F800000;
inline constexpr std::uint32_t f32_magnitude = 0x7FFFFFFF;

/// Drops `shift` bits, rounding to nearest even.
constexpr std::uint32_t shift_rounding(std::uint32_t bits, unsigned shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

struct F32 {
  using Stored = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

struct Bf16 {
  using Stored = std::uint16_t;

  static float widen(Stored value) { return std::bit_cast<float>(std::uint32_t{value} << 16U); }
  static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return (bits & f32_magnitude) > f32_infinity ? 0x7FC0U : shift_rounding(bits, 16);
  }
};

/// A format with a narrower exponent than fp32. `overflow` is the code after the largest number.
template <class Bits, unsigned mantissa, unsigned bias, std::uint32_t overflow, std::uint32_t nan>
struct Minifloat {
  using Stored = Bits;
  static constexpr unsigned sign_shift = 32 - 8 * sizeof(Bits);
  static constexpr unsigned shift = 23 - mantissa;
  static constexpr std::uint32_t rebias = (127 - bias) << 23U;
  static constexpr float quantum = std::bit_cast<float>((128 - bias - mantissa) << 23U);

  static float widen(Stored value) {
    const std::uint32_t sign = (std::uint32_t{value} << sign_shift) & ~f32_magnitude;
    const std::uint32_t magnitude = value & (f32_magnitude >> sign_shift);
    const auto subnormal = std::bit_cast<std::uint32_t>(
        static_cast<float>(static_cast<std::int32_t>(magnitude)) * quantum);
    const std::uint32_t finite =
        magnitude < 1U << mantissa ? subnormal : (magnitude << shift) + rebias;
    return std::bit_cast<float>(
        sign | (magnitude < overflow ? finite : f32_infinity | magnitude << shift));
  }

  static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & f32_magnitude;
    // Adding a number whose last place is the quantum makes the FPU round a subnormal.
    constexpr float carrier = quantum * 0x1p23F;
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + carrier) -
        std::bit_cast<std::uint32_t>(carrier);
    const std::uint32_t normal = shift_rounding(magnitude - rebias, shift);
    const std::uint32_t capped = normal < overflow ? normal : overflow;
    const std::uint32_t rounded = magnitude < rebias + (1U << 23U) ? subnormal : capped;
    return magnitude > f32_infinity ? nan : rounded | (bits & ~f32_magnitude) >> sign_shift;
  }
};

using F16 = Minifloat<std::uint16_t, 10, 15, 0x7C00, 0x7E00>;
using E4m3 = Minifloat<std::uint8_t, 3, 7, 0x7F, 0x7F>;

inline constexpr float largest_e4m3 = 448;

}  // namespace swapline::rules
