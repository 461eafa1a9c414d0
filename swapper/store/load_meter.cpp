#include "swapper/store/load_meter.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace swapline::store {
namespace {

constexpr double memory_seconds = 2;

// A drive with little to do runs at a burst speed that it could not keep up. So half of the time
// that it idles while others work counts against it, and its share at most doubles at a time.
constexpr double idle_weight = 0.5;

// Of the fastest drive's rate. A drive that got nothing could never show that it has recovered.
constexpr double least_rate = 1.0 / 64;

}  // namespace

void LoadMeter::begin(std::size_t drive) {
  const std::lock_guard lock(mutex_);
  advance();
  ++drives_[drive].outstanding;
  ++outstanding_;
}

void LoadMeter::end(std::size_t drive, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  advance();
  drives_[drive].bytes += static_cast<double>(bytes);
  --drives_[drive].outstanding;
  --outstanding_;
}

void LoadMeter::advance() {
  const auto now = std::chrono::steady_clock::now();
  const std::chrono::duration<double> elapsed = now - std::exchange(last_event_, now);
  if (outstanding_ == 0 || drives_.size() == 1) return;
  const double kept = std::exp(-elapsed.count() / memory_seconds);
  for (Load& drive : drives_) {
    drive.bytes = drive.bytes * kept + 1;  // Never zero, so that there are shares to give.
    drive.seconds =
        drive.seconds * kept + elapsed.count() * (drive.outstanding > 0 ? 1 : idle_weight);
  }
}

std::vector<double> LoadMeter::shares() const {
  const std::lock_guard lock(mutex_);
  std::vector<double> rates;
  rates.reserve(drives_.size());
  for (const Load& drive : drives_) rates.push_back(drive.bytes / drive.seconds);
  const double least = std::ranges::max(rates) * least_rate;
  double total = 0;
  for (double& rate : rates) total += rate = std::max(rate, least);
  for (double& rate : rates) rate /= total;
  return rates;
}

}  // namespace swapline::store
