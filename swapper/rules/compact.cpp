#include "swapper/rules/compact.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "swapper/rules/formats.hpp"
#include "swapper/rules/vector_target.hpp"

namespace swapline::rules {
namespace {

// Codes lie 2^shift apart in a float's bits, which leaves from 6 to 3 bits of mantissa.
constexpr unsigned finest_shift = 17;
constexpr unsigned coarsest_shift = 20;
constexpr unsigned ceiling_shift = 19;
constexpr unsigned shift_bits = 2;
constexpr std::uint32_t quiet_nan = 0x7FC00000;
constexpr std::int16_t bf16_infinity = f32_infinity >> 16U;

template <bool squares>
constexpr std::int32_t top_code = squares ? 255 : 127;

/// With one NaN, so that adding to it cannot carry into the sign.
std::uint32_t magnitude_of(float value) {
  return std::min(std::bit_cast<std::uint32_t>(value) & f32_magnitude, quiet_nan);
}

/// A code stands for the bits `(code + base) << shift`.
struct Grid {
  unsigned shift;
  std::int32_t base;

  Grid(GroupRange range, std::int32_t top) : shift(finest_shift + range % (1U << shift_bits)) {
    const std::uint32_t ceiling = std::uint32_t{range} >> shift_bits << ceiling_shift;
    base = static_cast<std::int32_t>((ceiling + (1U << shift) - 1) >> shift) - top;
  }
};

/// The finest grid that spans a group. A moment with a sign passes near zero all the time, so its
/// grid is always the widest.
template <bool squares>
GroupRange range_for(const float* values) {
  std::uint32_t greatest = 0;
  std::uint32_t below_least = f32_magnitude;  // Zeros wrap around, and so do not count.
  for (std::uint32_t index = 0; index < compact_group; ++index) {
    const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(values[index]) & f32_magnitude;
    greatest = std::max(greatest, magnitude);
    if constexpr (squares) below_least = std::min(below_least, magnitude - 1);
  }
  greatest = std::min(greatest, quiet_nan);
  const std::uint32_t ceiling = (greatest + (1U << ceiling_shift) - 1) >> ceiling_shift;
  const std::uint32_t span = (ceiling << ceiling_shift) - std::min(below_least, greatest);
  const unsigned needed = squares ? std::bit_width(span / (top_code<squares> - 1)) : coarsest_shift;
  return ceiling << shift_bits | (std::clamp(needed, finest_shift, coarsest_shift) - finest_shift);
}

template <bool squares>
void expand_groups(const std::uint8_t* __restrict codes, const GroupRange* ranges,
                   float* __restrict values, std::size_t groups) {
  for (; groups > 0; --groups, codes += compact_group, values += compact_group) {
    const Grid grid(*ranges++, top_code<squares>);
    for (std::uint32_t index = 0; index < compact_group; ++index) {
      // At the top of a word, the code is widened once, and not once for each use.
      const std::uint32_t code = std::uint32_t{codes[index]} << 24U;
      const std::uint32_t sign = squares ? 0 : code & ~f32_magnitude;
      const std::uint32_t above_base = (code ^ sign) >> (24 - grid.shift);
      const std::uint32_t magnitude = above_base == 0 ? 0 : above_base + (grid.base << grid.shift);
      values[index] = std::bit_cast<float>(sign | magnitude);
    }
  }
}

template <bool squares>
void compress_groups(const float* __restrict values, std::uint8_t* __restrict codes,
                     GroupRange* ranges, std::size_t groups, Noise noise) {
  // In a pass of their own, the ranges' long chains of operations overlap.
  for (std::size_t group = 0; group < groups; ++group)
    ranges[group] = range_for<squares>(values + group * compact_group);
  for (; groups > 0; --groups, codes += compact_group, values += compact_group) {
    const Grid grid(*ranges++, top_code<squares>);
    std::array<std::uint32_t, compact_group> words;  // Else each term is narrowed by itself.
    for (std::uint32_t index = 0; index < compact_group; ++index) {
      const std::uint32_t magnitude = magnitude_of(values[index]);
      const auto rounded = static_cast<std::int32_t>(
          (magnitude + (noise.next() >> (32 - grid.shift))) >> grid.shift);
      // Below the grid, both kinds err towards a smaller step.
      const std::int32_t level = std::max(rounded - grid.base, squares ? 1 : 0);
      const std::uint32_t sign =
          squares ? 0 : std::bit_cast<std::uint32_t>(values[index]) >> 31U << 7U;
      words[index] = magnitude == 0 ? 0 : level | sign;
    }
    std::ranges::copy(words, codes);
  }
}

void join(const std::uint16_t* __restrict weights, const std::int8_t* __restrict corrections,
          float* __restrict master, std::size_t count) {
  for (std::size_t index = 0; index < count; ++index) {
    const std::int16_t magnitude = weights[index] & f32_magnitude >> 16U;
    // All ones if 0 < magnitude < infinity. A comparison would be made in wider lanes.
    const std::int16_t is_ordinary =
        static_cast<std::int16_t>(-magnitude & (magnitude - bf16_infinity)) >> 15U;
    // The extra bit keeps a tie on the side of its weight.
    const std::int16_t offset =
        std::max<std::int16_t>(corrections[index] * 256, -0x7FFF) & is_ordinary;
    master[index] = std::bit_cast<float>((std::uint32_t{weights[index]} << 16U) + offset);
  }
}

void split(const float* __restrict master, std::uint16_t* __restrict weights,
           std::int8_t* __restrict corrections, std::size_t count, Noise noise) {
  for (std::size_t index = 0; index < count; ++index) {
    const std::uint32_t sign = std::bit_cast<std::uint32_t>(master[index]) & ~f32_magnitude;
    const std::uint32_t rounded = (sign | magnitude_of(master[index])) + (noise.next() >> 24U);
    weights[index] = (rounded + 0x8000) >> 16U;
    corrections[index] = static_cast<std::int8_t>(rounded >> 8U);
  }
}

template <auto body>
auto* fastest() {
  return for_this_cpu(detail::Compiled<body>::all);
}

/// Calls `visit` with each group that a run of elements touches, expanded, and the part of it that
/// lies in the run.
template <class Visit>
void for_groups(CompactField field, std::size_t first, std::size_t count, Visit visit) {
  std::array<float, compact_group> group{};
  for (std::size_t done = 0; done < count;) {
    const std::size_t skip = (first + done) % compact_group;
    const std::size_t start = first + done - skip;
    const std::size_t size = std::min(compact_group - skip, count - done);
    expand(field.from(start), group.data(), 1);
    visit(start, group.data(), std::span(group).subspan(skip, size), done);
    done += size;
  }
}

}  // namespace

Noise::Noise(std::uint64_t seed, std::uint64_t first_element) {
  for (int round = 0; round < 2; ++round) seed = (seed ^ (seed >> 31U)) * 0xBF58476D1CE4E5B9U;
  counter_ = ((seed >> 32U) + first_element) * stride;
}

void expand(const CompactField& field, float* values, std::size_t groups) {
  (field.is_squares ? fastest<expand_groups<true>>() : fastest<expand_groups<false>>())(
      field.codes, field.ranges, values, groups);
}

void compress(const float* values, const CompactField& field, std::size_t groups, Noise noise) {
  (field.is_squares ? fastest<compress_groups<true>>() : fastest<compress_groups<false>>())(
      values, field.codes, field.ranges, groups, noise);
}

void read_elements(CompactField field, std::size_t first, std::span<float> values) {
  for_groups(field, first, values.size(),
             [&](std::size_t, const float*, std::span<float> part, std::size_t done) {
               std::ranges::copy(part, &values[done]);
             });
}

void write_elements(std::span<const float> values, CompactField field, std::size_t first) {
  for_groups(field, first, values.size(),
             [&](std::size_t start, const float* group, std::span<float> part, std::size_t done) {
               std::copy_n(&values[done], part.size(), part.begin());
               compress(group, field.from(start), 1, Noise(1, start));
             });
}

void join_master(const void* weights, const std::int8_t* corrections, float* master,
                 std::size_t count) {
  fastest<join>()(static_cast<const std::uint16_t*>(weights), corrections, master, count);
}

void split_master(const float* master, void* weights, std::int8_t* corrections, std::size_t count,
                  Noise noise) {
  fastest<split>()(master, static_cast<std::uint16_t*>(weights), corrections, count, noise);
}

void correct_towards(std::span<const float> master, std::int8_t* corrections) {
  for (const float value : master) {
    const auto offset = static_cast<std::int32_t>(magnitude_of(value) -
                                                  magnitude_of(Bf16::widen(Bf16::narrow(value))));
    *corrections++ = static_cast<std::int8_t>(std::clamp((offset + 0x80) >> 8, -128, 127));
  }
}

}  // namespace swapline::rules
