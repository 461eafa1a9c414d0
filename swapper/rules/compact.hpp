#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

#include "swapline/tensor.hpp"

// The codes of compact state; see docs/format.md. A code is a float's leading bits, counted from
// its group's greatest value. The grid is thus the same whatever that value is, and moving a
// group's range adds no noise.
namespace swapline::rules {

inline constexpr std::uint32_t compact_group = 64;

/// A group's ceiling, and the spacing of its codes.
using GroupRange = std::uint16_t;

inline bool has_compact_state(DType weights) {
  return weights == DType::bf16 || weights == DType::f32;
}
/// Whether a built-in rule's field is never negative, and divides the step.
inline bool is_sum_of_squares(std::string_view field) {
  return field.ends_with("_sq") || field == "sum";
}

struct CompactField {
  std::uint8_t* codes;
  GroupRange* ranges;
  bool is_squares;

  CompactField from(std::size_t element) const {
    return {codes + element, ranges + element / compact_group, is_squares};
  }
};

/// Random bits from a counter, so that runs repeat. Rounding to nearest instead would stall a
/// moment that moves by a thousandth each step.
class Noise {
 public:
  Noise(std::uint64_t seed, std::uint64_t first_element);

  /// For `first_element`, and then for each one after it. The high bits are the good ones.
  std::uint32_t next() {
    const std::uint32_t mixed = std::exchange(counter_, counter_ + stride);
    return (mixed ^ (mixed >> 15U)) * 0x85EBCA6BU;
  }

 private:
  static constexpr std::uint32_t stride = 0x9E3779B1;

  std::uint32_t counter_;
};

void expand(const CompactField& field, float* values, std::size_t groups);
void compress(const float* values, const CompactField& field, std::size_t groups, Noise noise);
// The same for any run of elements.
void read_elements(CompactField field, std::size_t first, std::span<float> values);
void write_elements(std::span<const float> values, CompactField field, std::size_t first);

/// A master is a bf16 weight and the next 8 bits, as a signed correction. If the weight is changed
/// from outside, the old correction moves it by at most half of its last place.
void join_master(const void* weights, const std::int8_t* corrections, float* master,
                 std::size_t count);
void split_master(const float* master, void* weights, std::int8_t* corrections, std::size_t count,
                  Noise noise);
/// The corrections for the weights to which `master` rounds.
void correct_towards(std::span<const float> master, std::int8_t* corrections);

}  // namespace swapline::rules
