#include "aio/backlog.hpp"

#include <fcntl.h>

#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

class Backlog : public ::testing::Test {
 protected:
  void add(std::size_t count, std::size_t size, const aio::File& file,
           Direction direction = Direction::read) {
    for (; count > 0; --count) {
      backlog.add(entries.emplace_back(aio::Backlog::Entry{{direction, &file, 0, nullptr, size}}));
    }
  }

  std::size_t take() {
    const std::size_t before = in_flight.size();
    backlog.take(in_flight);
    return in_flight.size() - before;
  }

  void land_all(std::chrono::milliseconds gap = {}) {
    for (aio::Request* request : std::exchange(in_flight, {}))
      backlog.land(*static_cast<aio::Backlog::Entry*>(request), now += gap);
  }

  void show_bursts(Direction direction = Direction::read) {
    add(16, 2_MiB, drive, direction);
    take();
    land_all();
  }

  TempDir dir;
  aio::File drive{dir.path(), O_RDONLY};
  aio::Backlog backlog{64};
  std::deque<aio::Backlog::Entry> entries;
  std::vector<aio::Request*> in_flight;
  aio::BurstMeter::Time now;
};

TEST_F(Backlog, NothingIsHeldBackFromADriveThatAnswersOneByOne) {
  for (int round = 0; round < 8; ++round) {
    add(16, 4_MiB, drive, Direction::write);
    ASSERT_EQ(take(), 16);
    land_all(std::chrono::milliseconds(1));
  }
  EXPECT_FALSE(backlog.has_bursty_lane(Direction::write));
}

TEST_F(Backlog, ALongQueueCountsWhatWaitsAndWhatIsInFlight) {
  show_bursts();
  add(8, 2_MiB, drive);
  ASSERT_LT(take(), 8);
  EXPECT_TRUE(backlog.has_bursty_lane(Direction::read, 16_MiB));
  land_all();
  EXPECT_TRUE(backlog.has_bursty_lane(Direction::read));
  EXPECT_FALSE(backlog.has_bursty_lane(Direction::read, 16_MiB));
}

TEST_F(Backlog, HalfIsReadyWhenABurstOfCompletionsComes) {
  show_bursts();
  EXPECT_TRUE(backlog.has_bursty_lane(Direction::read));
  EXPECT_FALSE(backlog.has_bursty_lane(Direction::write));
  add(15, 2_MiB, drive);
  EXPECT_EQ(take(), 8);
  EXPECT_EQ(take(), 0);
  land_all();
  EXPECT_EQ(take(), 4);
  add(8, 2_MiB, drive);
  EXPECT_EQ(take(), 4);
}

TEST_F(Backlog, SmallRequestsAreBoundOnlyByTheDepth) {
  show_bursts();
  add(100, 16_KiB, drive);
  EXPECT_EQ(take(), 64);
  EXPECT_TRUE(backlog.is_full());
  land_all();
  EXPECT_EQ(take(), 36);
}

TEST_F(Backlog, AStuckDriveOrDirectionHoldsUpNoOther) {
  show_bursts(Direction::write);
  add(16, 2_MiB, drive, Direction::write);
  take();
  add(2, 2_MiB, drive);
  EXPECT_EQ(take(), 2);
  const aio::File other("/proc", O_RDONLY);
  add(2, 2_MiB, other, Direction::write);
  EXPECT_EQ(take(), 2);
}

}  // namespace
}  // namespace swapline::testing
