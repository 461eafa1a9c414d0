#include "swapper/store/placement.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "swapline/units.hpp"

namespace swapline::store {
namespace {

// A drive with less than this to write is about to idle.
constexpr std::uint64_t least_pending = 8_MiB;

// A drive that was full for a while does not then get everything.
constexpr double most_owed = 8_MiB;

}  // namespace

std::vector<std::size_t> Placement::rank(std::span<const double> shares, std::uint64_t size,
                                         std::uint64_t backlog) const {
  std::uint64_t in_flight = size;
  for (const Account& account : accounts_) in_flight += account.pending;
  const auto claim = [&](std::size_t drive) {
    const auto& [pending, owed] = accounts_[drive];
    // Shares are estimates. Behind a long backlog no drive is left to idle, which corrects them.
    const bool must_be_fed =
        pending < least_pending &&
        static_cast<double>(2 * (pending + size)) <= shares[drive] * static_cast<double>(backlog);
    const double room =
        shares[drive] * static_cast<double>(in_flight) - static_cast<double>(pending);
    return std::pair(must_be_fed, owed + room);
  };
  std::vector<std::size_t> drives(accounts_.size());
  std::iota(drives.begin(), drives.end(), 0);
  std::ranges::sort(drives, std::greater<>(), claim);
  return drives;
}

void Placement::begin(std::span<const double> shares, std::size_t drive, std::uint64_t size) {
  accounts_[drive].pending += size;
  for (std::size_t index = 0; index < accounts_.size(); ++index) {
    const double earned = (shares[index] - (index == drive ? 1 : 0)) * static_cast<double>(size);
    accounts_[index].owed = std::clamp(accounts_[index].owed + earned, -most_owed, most_owed);
  }
}

}  // namespace swapline::store
