#include "swapper/inspect/numbers.hpp"

#include <array>

#include "swapper/rules/vector_target.hpp"
#include "swapper/safetensors/converter.hpp"

namespace swapline::inspect {
namespace {

using Loop = void(const std::byte* data, std::size_t first, std::span<double> out, double scale);

template <class Stored>
void widen_each(const std::byte* data, std::size_t first, std::span<double> out, double scale) {
  const Stored* const values = reinterpret_cast<const Stored*>(data) + first;
  for (std::size_t at = 0; at < out.size(); ++at) out[at] = static_cast<double>(values[at]) * scale;
}

Loop* float_loop() { return rules::for_this_cpu(detail::Compiled<widen_each<float>>::all); }

/// Null for a type that C++ does not have.
Loop* loop_of(DType dtype) {
  switch (dtype) {
    case DType::f32:
    case DType::c64:
      return float_loop();
    case DType::f64:
    case DType::c128:
      return widen_each<double>;
    case DType::boolean:
    case DType::u8:
      return widen_each<std::uint8_t>;
    case DType::i8:
      return widen_each<std::int8_t>;
    case DType::u16:
      return widen_each<std::uint16_t>;
    case DType::i16:
      return widen_each<std::int16_t>;
    case DType::u32:
      return widen_each<std::uint32_t>;
    case DType::i32:
      return widen_each<std::int32_t>;
    case DType::u64:
      return widen_each<std::uint64_t>;
    case DType::i64:
      return widen_each<std::int64_t>;
    default:
      return nullptr;
  }
}

}  // namespace

unsigned numbers_per_element(DType dtype) {
  if (bits_of(dtype) < 8) return 0;
  return dtype == DType::c64 || dtype == DType::c128 ? 2 : 1;
}

void widen(DType dtype, float scale, const std::byte* data, std::size_t first,
           std::span<double> out) {
  if (Loop* const loop = loop_of(dtype)) return loop(data, first, out, scale);
  alignas(64) std::array<std::byte, number_block * sizeof(float)> floats;
  safetensors::Converter(dtype, DType::f32)
      .run(data + bytes_of(dtype, first), floats.data(), out.size());
  float_loop()(floats.data(), 0, out, scale);
}

long double widen_exactly(DType dtype, float scale, const std::byte* data, std::size_t index) {
  if (dtype == DType::i64) return reinterpret_cast<const std::int64_t*>(data)[index];
  if (dtype == DType::u64) return reinterpret_cast<const std::uint64_t*>(data)[index];
  double value = 0;
  widen(dtype, scale, data, index, {&value, 1});
  return value;
}

}  // namespace swapline::inspect
