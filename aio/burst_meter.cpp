#include "aio/burst_meter.hpp"

#include <algorithm>
#include <utility>

#include "swapline/units.hpp"

namespace swapline::aio {
namespace {

// Requests form a burst if they end faster than buffers can be checked and refilled, and also at
// over twice the drive's usual rate.
constexpr double refilled_bytes_per_second = 16e9;

// The verdict rests on about this much traffic.
constexpr double memory_bytes = 64_MiB;

// A longer pause is taken for idleness, which says nothing of the rate.
constexpr double longest_gap_seconds = 0.01;

// The share of the queue that has ended just before a request does. Whole queues that end together
// give 0.1 to 0.5, and requests that end at random 0.03 or less.
constexpr double bursty_share = 0.06;

}  // namespace

void BurstMeter::note(Time now, std::uint64_t bytes, std::uint64_t bytes_in_flight) {
  const std::chrono::duration<double> elapsed = now - std::exchange(last_, now);
  const double gap = std::min(elapsed.count(), longest_gap_seconds);
  const auto size = static_cast<double>(bytes);
  const double drained = gap * std::max(refilled_bytes_per_second, 2 / seconds_per_byte_);
  const double earlier = std::max(0.0, heap_ - drained);
  heap_ = earlier + size;
  const double share = earlier / (heap_ + static_cast<double>(bytes_in_flight));
  usual_share_ += (share - usual_share_) * size / memory_bytes;
  seconds_per_byte_ += (gap - seconds_per_byte_ * size) / memory_bytes;
}

bool BurstMeter::is_bursty() const { return usual_share_ > bursty_share; }

}  // namespace swapline::aio
