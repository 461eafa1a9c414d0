#include "aio/evicting_copy.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

#include "swapline/units.hpp"

namespace swapline::aio {
namespace {

#ifdef __x86_64__
constexpr std::size_t line_bytes = 64;

// Below this, the fence at the end costs more than is gained.
constexpr std::size_t least_bytes = 16_KiB;

/// Returns how much it has copied, which is all but a part of a line.
[[gnu::target("avx512f,clflushopt")]] std::size_t stream_lines(std::byte* to, const std::byte* from,
                                                               std::size_t size) {
  std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % line_bytes;
  std::memcpy(to, from, at);
  for (; at + line_bytes <= size; at += line_bytes) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
    _mm_clflushopt(const_cast<std::byte*>(from + at));
  }
  _mm_sfence();  // Nothing else orders such stores before the news that the transfer has ended.
  return at;
}
#endif

}  // namespace

void evicting_copy(std::byte* to, const std::byte* from, std::size_t size) {
  std::size_t done = 0;
#ifdef __x86_64__
  // VBMI2 came after clflushopt in every line of CPUs, and all compilers can ask for it.
  if (size >= least_bytes && __builtin_cpu_supports("avx512vbmi2")) {
    done = stream_lines(to, from, size);
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace swapline::aio
