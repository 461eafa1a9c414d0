#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace swapline::aio {

/// The free part of an address space: the pool's, or a data file's. Bytes come back in ranges of
/// any size but go out only as whole blocks, so a block that holds one live byte is never reused.
/// Not thread-safe.
class FreeRanges {
 public:
  void give(std::uint64_t offset, std::uint64_t size);

  /// The offset of `size` bytes (whole blocks) from the smallest range that has them.
  std::optional<std::uint64_t> take(std::uint64_t size);

  /// Takes the whole blocks of the range that ends at `end`, and returns where they start.
  std::uint64_t take_tail(std::uint64_t end);

  std::uint64_t largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }
  std::uint64_t total() const { return total_; }

 private:
  using Ranges = std::map<std::uint64_t, std::uint64_t>;  // Start to end.

  void insert(std::uint64_t start, std::uint64_t end);
  Ranges::iterator erase(Ranges::iterator range);

  Ranges ranges_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;  // Bytes in whole blocks, and start.
  std::uint64_t total_ = 0;                                    // Bytes in whole blocks.
};

}  // namespace swapline::aio
