#pragma once

#include <memory>

#include "aio/device/runtime.hpp"
#include "swapline/io.hpp"
#include "swapline/tensor.hpp"

namespace swapline::zero3 {

/// An address, and where it is.
struct Pointer {
  std::byte* data = nullptr;
  Place place{};

  Pointer operator+(std::size_t bytes) const { return {data + bytes, place}; }
  TensorView view(DType dtype, std::uint64_t first, std::uint64_t count) const {
    return {data + bytes_of(dtype, first), dtype, {count}, place};
  }
};

struct Buffer : Pointer {
  std::shared_ptr<void> memory{};
};

/// Allocates and copies alike on the host and on the GPU, if one is used. Its calls block.
class Memory {
 public:
  Memory(Place device, const IoOptions& options);

  /// Never null. Host memory is pinned if a GPU is used.
  Buffer allocate(Place place, std::size_t size) const;
  void copy(Pointer to, Pointer from, std::size_t size) const;
  void zero(Pointer at, std::size_t size) const;
  /// Waits for the work that the layers have put into their stream.
  void finish_compute() const;

 private:
  Place device_;
  std::shared_ptr<aio::DeviceRuntime> runtime_;
};

}  // namespace swapline::zero3
