#include "swapper/safetensors/converter.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "aio/fail.hpp"
#include "swapper/rules/codec.hpp"
#include "swapper/rules/formats.hpp"

namespace swapline::safetensors {
namespace {

constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

struct F64 {
  using Stored = double;
  static float widen(double value) { return static_cast<float>(value); }
  static double narrow(float value) { return value; }
};

/// On the way to a type narrower than f32: an inexact value gets an odd last bit, so that it cannot
/// pass for a tie when it is rounded again.
struct F64ToOdd {
  using Stored = double;
  static float widen(double value) {
    const auto nearest = static_cast<float>(value);
    const std::uint32_t toward_zero =
        std::bit_cast<std::uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(value) ? 1 : 0);
    return std::bit_cast<float>(toward_zero | (nearest != value ? 1U : 0U));
  }
};

using E5m2 = rules::Minifloat<std::uint8_t, 2, 15, 0x7C, 0x7F>;

/// A format without infinity, whose only NaN takes the place of negative zero.
template <unsigned mantissa, unsigned bias>
struct Fnuz {
  using Stored = std::uint8_t;
  static constexpr Stored nan = 0x80;
  using Signed = rules::Minifloat<Stored, mantissa, bias, nan, nan>;

  static float widen(Stored value) { return value == nan ? not_a_number : Signed::widen(value); }
  static Stored narrow(float value) {
    return Signed::narrow(std::fabs(value)) == 0 ? 0 : Signed::narrow(value);
  }
};

/// A power of two, as block scales are.
struct E8m0 {
  using Stored = std::uint8_t;
  static float widen(Stored value) {
    return value == 0xFF ? not_a_number : std::ldexp(1.0F, value - 127);
  }
};

template <class Format>
void decode(const void* from, float* to, std::size_t count, float /*scale*/) {
  const auto* stored = static_cast<const typename Format::Stored*>(from);
  for (std::size_t at = 0; at < count; ++at) to[at] = Format::widen(stored[at]);
}

template <class Format>
void encode(const float* from, void* to, std::size_t count, float /*scale*/) {
  auto* stored = static_cast<typename Format::Stored*>(to);
  for (std::size_t at = 0; at < count; ++at) stored[at] = Format::narrow(from[at]);
}

/// Either is null if the type has none.
std::pair<Converter::Decode, Converter::Encode> loops_of(DType dtype) {
  if (rules::has_codec(dtype)) {
    const rules::Codec codec = rules::codec_of(dtype);
    return {codec.decode, codec.encode};
  }
  switch (dtype) {
    case DType::f64:
      return {decode<F64>, encode<F64>};
    case DType::f8_e5m2:
      return {decode<E5m2>, encode<E5m2>};
    case DType::f8_e4m3_fnuz:
      return {decode<Fnuz<3, 8>>, encode<Fnuz<3, 8>>};
    case DType::f8_e5m2_fnuz:
      return {decode<Fnuz<2, 16>>, encode<Fnuz<2, 16>>};
    case DType::f8_e8m0:
      return {decode<E8m0>, nullptr};
    default:
      return {};
  }
}

}  // namespace

Converter::Converter(DType from, DType to) : from_(from) {
  if (from == to) return;
  decode_ = from == DType::f64 && to != DType::f32 ? decode<F64ToOdd> : loops_of(from).first;
  encode_ = loops_of(to).second;
  if (decode_ == nullptr || encode_ == nullptr) {
    fail(ErrorCode::invalid_argument, "there is no conversion from {} to {}", name_of(from),
         name_of(to));
  }
  from_bytes_ = bytes_of(from, 1);
  to_bytes_ = bytes_of(to, 1);
}

std::uint64_t Converter::units_in(std::uint64_t elements) const {
  if (!only_copies()) return elements;
  const std::uint64_t bits = elements * bits_of(from_);
  if (bits % 8 != 0) {
    fail(ErrorCode::invalid_argument, "a range of {} must begin and end on a byte", name_of(from_));
  }
  return bits / 8;
}

void Converter::run(const std::byte* from, std::byte* to, std::size_t units) const {
  if (only_copies()) {
    std::memcpy(to, from, units);
    return;
  }
  // The format lets a tensor begin at any byte.
  const bool is_aligned = std::bit_cast<std::uintptr_t>(from) % from_bytes_ == 0 &&
                          std::bit_cast<std::uintptr_t>(to) % to_bytes_ == 0;
  constexpr std::size_t block = 1024;
  alignas(64) std::array<float, block> wide;
  alignas(64) std::array<std::byte, block * sizeof(double)> aligned;
  for (std::size_t at = 0; at < units; at += block) {
    const std::size_t count = std::min(block, units - at);
    const std::byte* source = from + at * from_bytes_;
    std::byte* target = to + at * to_bytes_;
    if (!is_aligned) std::memcpy(aligned.data(), source, count * from_bytes_);
    decode_(is_aligned ? source : aligned.data(), wide.data(), count, 1);
    encode_(wide.data(), is_aligned ? target : aligned.data(), count, 1);
    if (!is_aligned) std::memcpy(target, aligned.data(), count * to_bytes_);
  }
}

}  // namespace swapline::safetensors
