#include "aio/burst_meter.hpp"

#include <fmt/core.h>

#include <random>

#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

using namespace std::chrono_literals;

class BurstMeter : public ::testing::Test {
 protected:
  /// Each request is replaced as soon as it ends.
  void end_at_random(double bytes_per_second, std::uint64_t size, std::uint64_t depth) {
    std::exponential_distribution gap(bytes_per_second / static_cast<double>(size));
    for (std::uint64_t done = 0; done < 1_GiB; done += size) {
      now += std::chrono::nanoseconds(static_cast<std::int64_t>(gap(random) * 1e9));
      meter.note(now, size, (depth - 1) * size);
    }
  }

  void end_together(double bytes_per_second, std::uint64_t size, std::uint64_t depth) {
    const double period = static_cast<double>(size * depth) / bytes_per_second;
    for (std::uint64_t done = 0; done < 256_MiB; done += size * depth) {
      now += std::chrono::nanoseconds(static_cast<std::int64_t>(period * 1e9));
      for (std::uint64_t left = depth; left-- > 0;) meter.note(now += 1us, size, left * size);
    }
  }

  aio::BurstMeter meter;
  aio::BurstMeter::Time now;
  std::mt19937_64 random{std::hash<std::string_view>()("bursts")};
};

TEST_F(BurstMeter, FollowsADriveThatChangesAtAnyRateAndSize) {
  EXPECT_FALSE(meter.is_bursty());
  for (const double rate : {2e8, 2e9, 7e9, 30e9, 60e9}) {
    for (const std::uint64_t size : {256_KiB, 1_MiB, 4_MiB}) {
      SCOPED_TRACE(fmt::format("{} bytes a second in requests of {}", rate, size));
      end_together(rate, size, 12_MiB / size);
      EXPECT_TRUE(meter.is_bursty());
      end_at_random(rate, size, 64_MiB / size);
      EXPECT_FALSE(meter.is_bursty());
    }
  }
}

TEST_F(BurstMeter, AFewSmallRequestsOrAPauseChangeNothing) {
  end_together(7e9, 4_MiB, 3);
  for (int count = 0; count < 1000; ++count) meter.note(now += 1s, 4_KiB, 0);
  EXPECT_TRUE(meter.is_bursty());
}

}  // namespace
}  // namespace swapline::testing
