#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace swapline::store {

/// Chooses a drive for each write, so that each gets its share of the bytes, whether writes come
/// one at a time or all at once. Choosing the quickest drive for each would put everything that is
/// written one at a time on one drive, to be read back at that drive's rate alone.
///
/// `shares` has a fraction for each drive, and they add up to one.
class Placement {
 public:
  explicit Placement(std::size_t drives) : accounts_(drives) {}

  /// All drives, the best first, for `size` bytes that `backlog` more will follow.
  std::vector<std::size_t> rank(std::span<const double> shares, std::uint64_t size,
                                std::uint64_t backlog) const;

  void begin(std::span<const double> shares, std::size_t drive, std::uint64_t size);
  void end(std::size_t drive, std::uint64_t size) { accounts_[drive].pending -= size; }

 private:
  struct Account {
    std::uint64_t pending = 0;  // Placed, and not written yet.
    double owed = 0;            // Bytes by which it is behind its share.
  };

  std::vector<Account> accounts_;
};

}  // namespace swapline::store
