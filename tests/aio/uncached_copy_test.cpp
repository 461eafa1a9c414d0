#include "aio/uncached_copy.hpp"

#include <cstring>

#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

void expect_a_memcpy(decltype(aio::streaming_copy)& copy) {
  const Bytes random = random_bytes(17_KiB, 1);
  const auto source = std::as_bytes(std::span(random));
  for (const std::size_t size : {0_KiB, 16_KiB - 1, 16_KiB, 16_KiB + 1, 16_KiB + 63}) {
    for (const std::size_t from : {0, 1, 33}) {
      for (std::size_t to = 0; to < 64; ++to) {
        std::vector copied(source.size(), std::byte{0xA5});
        std::vector expected = copied;
        copy(&copied[to], &source[from], size);
        std::memcpy(&expected[to], &source[from], size);
        ASSERT_TRUE(copied == expected) << size << " bytes from " << from << " to " << to;
      }
    }
  }
}

TEST(StreamingCopy, IsAMemcpyAtEveryAlignment) { expect_a_memcpy(aio::streaming_copy); }

TEST(EvictingCopy, IsAMemcpyAtEveryAlignment) { expect_a_memcpy(aio::evicting_copy); }

}  // namespace
}  // namespace swapline::testing
