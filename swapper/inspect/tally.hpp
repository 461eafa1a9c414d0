#pragma once

#include <cmath>

#include "swapline/inspect.hpp"

namespace swapline::inspect {

/// Sums over finite numbers.
struct Moments {
  double min = INFINITY;
  double max = -INFINITY;
  double sum = 0;
  double squares = 0;
  double zeros = 0;

  void add(const Moments& other);
};

/// Builds up the statistics of one field from blocks of its numbers.
class Tally {
 public:
  explicit Tally(Statistics& result) : result_(result) {}

  /// `first` is the index of the block's first number. The numbers are overwritten.
  void add(std::span<double> numbers, std::uint64_t first, unsigned per_element);
  void finish();

 private:
  Statistics& result_;
  Moments finite_;
};

/// For the second pass, once `min` and `max` are known.
void add_to_histogram(Statistics& statistics, std::span<const double> numbers);

}  // namespace swapline::inspect
