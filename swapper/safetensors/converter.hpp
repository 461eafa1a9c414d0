#pragma once

#include <cstddef>

#include "swapline/tensor.hpp"

namespace swapline::safetensors {

/// Turns units of one element type into units of another. A unit is an element, or a byte if the
/// types are the same, which also serves those that are narrower than a byte.
class Converter {
 public:
  using Decode = void (*)(const void* from, float* to, std::size_t count, float scale);
  using Encode = void (*)(const float* from, void* to, std::size_t count, float scale);

  /// Throws if there is no such conversion.
  Converter(DType from, DType to);

  bool only_copies() const { return decode_ == nullptr; }
  std::size_t from_bytes() const { return from_bytes_; }
  std::size_t to_bytes() const { return to_bytes_; }

  /// Throws if the elements end within a byte.
  std::uint64_t units_in(std::uint64_t elements) const;

  /// Works at any alignment. Call it within an `IeeeScope`.
  void run(const std::byte* from, std::byte* to, std::size_t units) const;

 private:
  DType from_;
  std::size_t from_bytes_ = 1;
  std::size_t to_bytes_ = 1;
  Decode decode_ = nullptr;
  Encode encode_ = nullptr;
};

}  // namespace swapline::safetensors
