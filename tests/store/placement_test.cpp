#include "swapper/store/placement.hpp"

#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;

class PlacementTest : public ::testing::Test {
 protected:
  /// Returns the MiB that each drive has got. Unless `waits`, no write ends.
  std::vector<double> place(int count, std::uint64_t size, bool waits) {
    std::vector<double> placed(shares.size());
    while (count-- > 0) {
      const std::size_t drive = placement.rank(shares, size, waits ? 0 : count * size).front();
      placement.begin(shares, drive, size);
      if (waits) placement.end(drive, size);
      placed[drive] += static_cast<double>(size) / 1_MiB;
    }
    return placed;
  }

  std::vector<double> shares = {0.125, 0.625, 0.25};
  store::Placement placement{3};
};

TEST_F(PlacementTest, EachDriveGetsItsShareHoweverTheWritesCome) {
  for (const bool waits : {true, false}) {
    for (const std::uint64_t size : {64_KiB, 1_MiB, 4_MiB}) {
      placement = store::Placement(3);
      EXPECT_THAT(place(static_cast<int>(800_MiB / size), size, waits),
                  ElementsAre(DoubleNear(100, 4), DoubleNear(500, 4), DoubleNear(200, 4)));
    }
  }
}

TEST_F(PlacementTest, AnIdleDriveIsFedOnlyIfItWouldEndBeforeTheBacklogDoes) {
  shares = {0.02, 0.49, 0.49};
  for (const std::size_t busy : {1, 2}) placement.begin(shares, busy, 8_MiB);
  placement.begin(shares, 0, 4_MiB);
  placement.end(0, 4_MiB);
  EXPECT_EQ(placement.rank(shares, 4_MiB, 1_GiB).front(), 0);
  placement.end(1, 4_MiB);
  EXPECT_EQ(placement.rank(shares, 4_MiB, 8_MiB).front(), 1);
}

TEST_F(PlacementTest, ADriveThatWasFullDoesNotThenGetEverything) {
  for (int index = 0; index < 10'000; ++index) {
    placement.begin(shares, 1 + index % 2, 1_MiB);
    placement.end(1 + index % 2, 1_MiB);
  }
  EXPECT_THAT(place(400, 1_MiB, true)[0], DoubleNear(50, 12));
}

}  // namespace
}  // namespace swapline::testing
