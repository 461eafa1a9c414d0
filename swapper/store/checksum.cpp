#include "swapper/store/checksum.hpp"

#include <xxhash.h>
#ifdef __x86_64__
#include <xxh_x86dispatch.h>  // Redirects XXH3 to the widest vector unit that the CPU has.
#endif

#include <array>

#include "aio/trace.hpp"

namespace swapline::store {

std::uint64_t checksum_of(const void* data, std::size_t size) {
  // The dispatcher sets itself up on its first long input, without a lock.
  [[maybe_unused]] static const std::uint64_t warmed_up = [] {
    const std::array<char, 1024> sample{};
    return XXH3_64bits(sample.data(), sample.size());
  }();
  using aio::trace::Span;
  const Span span = size < 64_KiB ? Span() : Span("checksum", {}, size);
  return XXH3_64bits(data, size);
}

}  // namespace swapline::store
