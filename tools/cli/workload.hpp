#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "swapline/place.hpp"

// What the benchmarks move around.
namespace swapline::cli {

/// "host", "cuda" or "cuda:N".
Place parse_place(const std::string& text);

/// Eight bytes that no drive can compress, different for each `index`.
inline std::uint64_t random_word(std::uint64_t index) {
  index = (index + 1) * 0x9E3779B97F4A7C15U;
  index = (index ^ (index >> 32U)) * 0xD6E8FEB86659FD93U;
  return index ^ (index >> 29U);
}

/// Ordinary, unpinned host memory that starts on a page, or GPU memory.
class Buffer {
 public:
  Buffer(Place place, std::size_t size);

  std::byte* data() const { return memory_.get(); }

  /// Calls `visit`, on several threads, with each part of a range as host memory, and its offset.
  /// With `writes`, what it leaves there goes into the buffer; otherwise it sees what that holds.
  using Visit = std::function<void(std::size_t offset, std::span<std::byte> part)>;
  void visit(std::size_t offset, std::size_t size, bool writes, const Visit& visit) const;

 private:
  Place place_;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace swapline::cli
