#pragma once

#include <chrono>
#include <cstdint>

namespace swapline::aio {

/// Tells whether a drive reports its requests one by one, or much of its queue at a time.
class BurstMeter {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// A request of `bytes` has ended at `now`, and left `bytes_in_flight`.
  void note(Time now, std::uint64_t bytes, std::uint64_t bytes_in_flight);
  bool is_bursty() const;

 private:
  Time last_;
  double heap_ = 0;  // Bytes that have ended too lately to have been dealt with.
  double usual_share_ = 0;
  double seconds_per_byte_ = 1e-9;
};

}  // namespace swapline::aio
