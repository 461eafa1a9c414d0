#include "swapper/inspect/tally.hpp"

#include <algorithm>

#include "swapper/rules/vector_target.hpp"

namespace swapline::inspect {
namespace {

/// Independent lanes let the compiler use vectors without reordering any sum.
Moments moments_of(std::span<const double> numbers) {
  constexpr std::size_t lanes = 16;
  using Lanes = std::array<double, lanes>;
  Lanes min;
  Lanes max;
  min.fill(INFINITY);
  max.fill(-INFINITY);
  Lanes sum{};
  Lanes squares{};
  Lanes zeros{};
  const auto take = [&](std::size_t lane, double value) {
    min[lane] = value < min[lane] ? value : min[lane];
    max[lane] = value > max[lane] ? value : max[lane];
    sum[lane] += value;
    squares[lane] += value * value;
    zeros[lane] += value == 0 ? 1.0 : 0.0;
  };
  std::size_t at = 0;
  for (; at + lanes <= numbers.size(); at += lanes) {
#pragma GCC unroll 1
    for (std::size_t lane = 0; lane < lanes; ++lane) take(lane, numbers[at + lane]);
  }
  for (; at < numbers.size(); ++at) take(0, numbers[at]);
  Moments all;
  for (std::size_t lane = 0; lane < lanes; ++lane)
    all.add({min[lane], max[lane], sum[lane], squares[lane], zeros[lane]});
  return all;
}

}  // namespace

void Moments::add(const Moments& other) {
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  sum += other.sum;
  squares += other.squares;
  zeros += other.zeros;
}

void Tally::add(std::span<double> numbers, std::uint64_t first, unsigned per_element) {
  const auto measure = rules::for_this_cpu(detail::Compiled<moments_of>::all);
  result_.count += numbers.size();
  const Moments hoped = measure(numbers);
  if (std::isfinite(hoped.sum)) return finite_.add(hoped);
  std::size_t kept = 0;
  for (std::size_t at = 0; at < numbers.size(); ++at) {
    if (std::isfinite(numbers[at])) {
      numbers[kept++] = numbers[at];
      continue;
    }
    ++(std::isnan(numbers[at]) ? result_.nans : result_.infinities);
    if (!result_.first_non_finite) result_.first_non_finite = (first + at) / per_element;
  }
  finite_.add(measure(numbers.first(kept)));
}

void Tally::finish() {
  const std::uint64_t finite = result_.count - result_.nans - result_.infinities;
  result_.zeros = static_cast<std::uint64_t>(finite_.zeros);
  result_.min = finite > 0 ? finite_.min : NAN;
  result_.max = finite > 0 ? finite_.max : NAN;
  result_.mean = finite > 0 ? finite_.sum / static_cast<double>(finite) : NAN;
  result_.norm = std::sqrt(finite_.squares);
}

void add_to_histogram(Statistics& statistics, std::span<const double> numbers) {
  if (statistics.histogram.empty()) return;
  const auto bins = static_cast<double>(statistics.histogram.size());
  // Halves, since the whole range of an f64 tensor may overflow.
  const double start = statistics.min / 2;
  const double range = statistics.max / 2 - start;
  for (const double value : numbers) {
    if (!std::isfinite(value)) continue;
    const double bin = range > 0 ? (value / 2 - start) / range * bins : 0;
    ++statistics.histogram[static_cast<std::size_t>(std::clamp(bin, 0.0, bins - 1))];
  }
}

}  // namespace swapline::inspect
