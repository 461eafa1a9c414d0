#include "aio/uncached_copy.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

#include "swapline/units.hpp"

namespace swapline::aio {

#ifdef __x86_64__
namespace {

constexpr std::size_t line_bytes = 64;

// Below this, the fence at the end costs more than is gained.
constexpr std::size_t least_streamed = 16_KiB;

/// Memory is the bound, so wider vectors than SSE2's gain nothing.
[[gnu::target("clflushopt")]] void stream_lines(std::byte* to, const std::byte* from,
                                                std::size_t size, bool evict_source) {
  if (size < least_streamed) {
    std::memcpy(to, from, size);
    return;
  }
  std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % line_bytes;
  std::memcpy(to, from, at);
  for (; at + line_bytes <= size; at += line_bytes) {
    for (std::size_t part = 0; part < line_bytes; part += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at + part),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at + part)));
    }
    if (evict_source) _mm_clflushopt(const_cast<std::byte*>(from + at));
  }
  _mm_sfence();  // Nothing else orders such stores before the news that the copy has ended.
  std::memcpy(to + at, from + at, size - at);
}

}  // namespace

void streaming_copy(std::byte* to, const std::byte* from, std::size_t size) {
  stream_lines(to, from, size, false);
}

void evicting_copy(std::byte* to, const std::byte* from, std::size_t size) {
  stream_lines(to, from, size, __builtin_cpu_supports("clflushopt"));
}
#else
void streaming_copy(std::byte* to, const std::byte* from, std::size_t size) {
  std::memcpy(to, from, size);
}

void evicting_copy(std::byte* to, const std::byte* from, std::size_t size) {
  std::memcpy(to, from, size);
}
#endif

}  // namespace swapline::aio
