#include "swapline/tensor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "swapline/swap_id.hpp"

namespace swapline {
namespace {

struct TypeFacts {
  std::string_view name;
  unsigned bits;
};

const TypeFacts& facts_of(DType dtype) {
  static constexpr std::array<TypeFacts, dtype_count> table = {{
      {"f32", 32},    {"bf16", 16},   {"f16", 16},         {"f8_e4m3", 8},      {"f64", 64},
      {"bool", 8},    {"u8", 8},      {"i8", 8},           {"u16", 16},         {"i16", 16},
      {"u32", 32},    {"i32", 32},    {"u64", 64},         {"i64", 64},         {"c64", 64},
      {"c128", 128},  {"f8_e5m2", 8}, {"f8_e4m3_fnuz", 8}, {"f8_e5m2_fnuz", 8}, {"f8_e8m0", 8},
      {"f6_e2m3", 6}, {"f6_e3m2", 6}, {"f4", 4},
  }};
  const auto index = static_cast<unsigned>(dtype);
  if (index >= dtype_count) fail(ErrorCode::invalid_argument, "there is no element type {}", index);
  return table[index];
}

}  // namespace

std::string_view name_of(DType dtype) { return facts_of(dtype).name; }
unsigned bits_of(DType dtype) { return facts_of(dtype).bits; }

DType dtype_named(std::string_view name) {
  for (unsigned code = 0; code < dtype_count; ++code) {
    if (name_of(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  fail(ErrorCode::invalid_argument, "there is no element type {}", in_quotes(name));
}

std::uint64_t count_of(const Shape& shape) {
  if (shape.size() > most_dimensions) {
    fail(ErrorCode::invalid_argument, "a shape of {} dimensions is past the limit of {}",
         shape.size(), most_dimensions);
  }
  if (std::ranges::contains(shape, 0)) return 0;
  std::uint64_t count = 1;
  for (const std::uint64_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count) || count > most_elements) {
      fail(ErrorCode::invalid_argument, "the shape [{}] is past the limit of 2^48 elements",
           fmt::join(shape, ", "));
    }
  }
  return count;
}

std::uint64_t bytes_of(DType dtype, std::uint64_t count) {
  return divide_up(count * bits_of(dtype), 8);
}

std::string describe(DType dtype, const Shape& shape) {
  return fmt::format("{}[{}]", name_of(dtype), fmt::join(shape, ", "));
}

SwapId::SwapId(std::string text) : text_(std::move(text)) {
  if (text_.empty()) fail(ErrorCode::invalid_argument, "an ID cannot be empty");
  if (text_.size() > longest) {
    fail(ErrorCode::invalid_argument, "the ID that begins {} has {} bytes; the limit is {}",
         in_quotes(text_.substr(0, 40)), text_.size(), longest);
  }
}

}  // namespace swapline
