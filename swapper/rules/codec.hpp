#pragma once

#include <cstddef>

#include "swapline/tensor.hpp"

namespace swapline::rules {

/// Vectorised loops between one element type and fp32. A stored value stands for itself times
/// `scale`, which `encode` and `adopt` heed only for f8_e4m3.
struct Codec {
  std::size_t element_bytes;
  void (*decode)(const void* from, float* to, std::size_t count, float scale);
  void (*encode)(const float* from, void* to, std::size_t count, float scale);
  /// Where `master` does not round to `live`, takes the live value. Says whether it took any.
  bool (*adopt)(const void* live, float* master, std::size_t count, float scale);
  /// Adds in fp32 and rounds back, as torch does.
  void (*add_to)(const float* from, void* sum, std::size_t count);
  /// In double precision and a fixed order.
  double (*sum_squares)(const void* values, std::size_t count);
};

bool has_codec(DType dtype);
Codec codec_of(DType dtype);

/// The greatest magnitude that is finite.
float largest_finite(const float* values, std::size_t count);

}  // namespace swapline::rules
