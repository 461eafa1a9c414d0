#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <map>

namespace swapline::optimizer {

/// A sum of non-negative terms whose bits do not depend on their order, so neither tiling nor
/// threads change a gradient's norm. Mantissas are added as integers, one sum for each exponent.
class ExactSum {
 public:
  void add(double term) {
    if (!std::isfinite(term)) {
      non_finite_ += term;
    } else if (term != 0) {  // The square of any float is a normal double.
      const auto bits = std::bit_cast<std::uint64_t>(term);
      const std::uint64_t mantissa = (bits & (implicit_one - 1)) | implicit_one;
      bins_[static_cast<int>(bits >> 52U)] += mantissa;
    }
  }

  void add(const ExactSum& other) {
    non_finite_ += other.non_finite_;
    for (const auto& [exponent, total] : other.bins_) bins_[exponent] += total;
  }

  bool is_finite() const { return non_finite_ == 0; }

  double value() const {
    double sum = non_finite_;
    for (const auto& [exponent, total] : bins_) {
      sum += std::ldexp(static_cast<double>(total), exponent - 1075);
    }
    return sum;
  }

 private:
  static constexpr std::uint64_t implicit_one = 1ULL << 52U;

  std::map<int, __uint128_t> bins_;
  double non_finite_ = 0;
};

}  // namespace swapline::optimizer
