#include "swapper/rules/codec.hpp"

#include <array>
#include <type_traits>

#include "aio/async/workers.hpp"
#include "aio/fail.hpp"
#include "swapper/rules/formats.hpp"
#include "swapper/rules/vector_target.hpp"

namespace swapline::rules {
namespace {

/// Asks for the `size` bytes that lie a page past `data`, which need not exist. The CPU's own
/// prefetcher stops at the end of every page.
void prefetch_next_page(const void* data, std::size_t size) {
  constexpr std::size_t page = 4096;
  constexpr std::size_t cache_line = 64;
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(data) + page;
  for (std::size_t at = 0; at < size; at += cache_line)
    __builtin_prefetch(std::bit_cast<const void*>(start + at));
}

template <class Format>
struct Loops {
  using Stored = typename Format::Stored;

  static Stored narrow(float value, float scale) {
    return Format::narrow(std::is_same_v<Format, E4m3> ? value / scale : value);
  }

  static void decode(const void* from, float* __restrict to, std::size_t count, float scale) {
    const auto* __restrict stored = static_cast<const Stored*>(from);
    for (std::size_t at = 0; at < count; ++at) to[at] = Format::widen(stored[at]) * scale;
  }

  static void encode(const float* __restrict from, void* to, std::size_t count, float scale) {
    auto* __restrict stored = static_cast<Stored*>(to);
    for (std::size_t at = 0; at < count; ++at) stored[at] = narrow(from[at], scale);
  }

  static bool adopt(const void* live, float* master, std::size_t count, float scale) {
    const auto* stored = static_cast<const Stored*>(live);
    Stored differences = 0;
    if constexpr (std::is_integral_v<Stored>) {
      for (std::size_t at = 0; at < count; ++at)
        differences |= narrow(master[at], scale) ^ stored[at];
    }
    if (differences == 0) return false;
    for (std::size_t at = 0; at < count; ++at) {
      if (narrow(master[at], scale) != stored[at]) master[at] = Format::widen(stored[at]) * scale;
    }
    return true;
  }

  static void add_to(const float* __restrict from, void* sum, std::size_t count) {
    auto* __restrict stored = static_cast<Stored*>(sum);
    for (std::size_t at = 0; at < count; ++at) {
      stored[at] = Format::narrow(Format::widen(stored[at]) + from[at]);
    }
  }

  static double sum_squares(const void* values, std::size_t count) {
    constexpr std::size_t lanes = 32;  // Fixed, so that the order does not follow the vector width.
    const auto* stored = static_cast<const Stored*>(values);
    std::array<double, lanes> sums{};
    const auto add_row = [&](std::size_t width) {
#pragma GCC unroll 1  // Unrolled, the row would no longer be a loop to vectorise.
      for (std::size_t lane = 0; lane < width; ++lane) {
        const double value = Format::widen(stored[lane]);
        sums[lane] += value * value;
      }
      stored += width;
    };
    for (std::size_t row = 0; row < count / lanes; ++row) {
      prefetch_next_page(stored, lanes * sizeof(Stored));
      add_row(lanes);
    }
    add_row(count % lanes);
    for (std::size_t lane = 0; lane < 8; ++lane) {
      sums[lane] = (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24]);
    }
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) +
           ((sums[1] + sums[5]) + (sums[3] + sums[7]));
  }

  static Codec codec() {
    using detail::Compiled;
    return {sizeof(Stored),
            for_this_cpu(Compiled<decode>::all),
            for_this_cpu(Compiled<encode>::all),
            for_this_cpu(Compiled<adopt>::all),
            for_this_cpu(Compiled<add_to>::all),
            for_this_cpu(Compiled<sum_squares>::all)};
  }
};

float largest_finite_loop(const float* values, std::size_t count) {
  std::int32_t largest = 0;
  for (std::size_t at = 0; at < count; ++at) {
    const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(values[at]) & f32_magnitude;
    const std::uint32_t keep = magnitude < f32_infinity ? ~0U : 0U;
    const auto finite = static_cast<std::int32_t>(magnitude & keep);
    largest = finite > largest ? finite : largest;
  }
  return std::bit_cast<float>(largest);
}

}  // namespace

bool has_codec(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16 ||
         dtype == DType::f8_e4m3;
}

Codec codec_of(DType dtype) {
  switch (dtype) {
    case DType::f32:
      return Loops<F32>::codec();
    case DType::bf16:
      return Loops<Bf16>::codec();
    case DType::f16:
      return Loops<F16>::codec();
    case DType::f8_e4m3:
      return Loops<E4m3>::codec();
    default:
      fail(ErrorCode::invalid_argument, "arithmetic is on f32, bf16, f16 and f8_e4m3, not on {}",
           name_of(dtype));
  }
}

float largest_finite(const float* values, std::size_t count) {
  return for_this_cpu(detail::Compiled<largest_finite_loop>::all)(values, count);
}

}  // namespace swapline::rules

namespace swapline {

void convert(const ConstTensorView& from, const TensorView& to) {
  const std::uint64_t count = from.count();
  if (count != to.count() || !from.place.on_host() || !to.place.on_host()) {
    fail(ErrorCode::invalid_argument,
         "convert needs host tensors of one size, not {} on {} and {} on {}",
         describe(from.dtype, from.shape), from.place.name(), describe(to.dtype, to.shape),
         to.place.name());
  }
  const rules::Codec source = rules::codec_of(from.dtype);
  const rules::Codec target = rules::codec_of(to.dtype);
  const aio::IeeeScope ieee;
  std::array<float, 1024> block;
  for (std::uint64_t at = 0; at < count; at += block.size()) {
    const std::size_t size = std::min<std::uint64_t>(block.size(), count - at);
    source.decode(static_cast<const std::byte*>(from.data) + at * source.element_bytes,
                  block.data(), size, 1);
    target.encode(block.data(), static_cast<std::byte*>(to.data) + at * target.element_bytes, size,
                  1);
  }
}

}  // namespace swapline
