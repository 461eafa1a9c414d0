#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

/// A drive of 16 MiB beside one with plenty of room.
class FullDrive : public SwapperTest {
 protected:
  void with_small_drive(const std::function<void()>& body) {
    fs::create_directory(small);
    in_child([&] {
      if (!mount_privately(small, "tmpfs", "size=16m")) GTEST_SKIP() << "mounting needs root";
      body();
    });
  }

  Store open_store(std::vector<fs::path> paths) {
    return Store({.paths = std::move(paths), .memory = 16_MiB, .io = faults.options()});
  }

  fs::path small = dir / "small";
  fs::path large = dir / "large";
  Bytes data = random_bytes(80_MiB, 1);
};

TEST_F(FullDrive, IsNotAskedForRoomAtEveryWrite) {
  with_small_drive([this] {
    Store store = open_store({large, small});
    put(store, "filler", data);
    faults.take_calls();
    for (int index = 0; index < 600; ++index) put(store, std::to_string(index), Bytes(64_KiB));
    EXPECT_LT(faults.take_calls().size(), 100);
    EXPECT_TRUE(same(get(store, "filler"), data));
  });
}

TEST_F(FullDrive, RoomThatAppearsIsUsedAtOnce) {
  Store store = open_store({small, large});
  faults.fail_calls("reserve", ENOSPC);
  EXPECT_TRUE(fails_with(ErrorCode::no_space, {"swapline.data"}, [&] { put(store, "t", data); }));
  faults.heal();
  put(store, "t", data);
  EXPECT_TRUE(same(get(store, "t"), data));
}

TEST_F(FullDrive, AsTheFirstOfTwoItStillTakesCommits) {
  with_small_drive([this] {
    Store store = open_store({small, large});
    for (int index = 0; index < 1000; ++index) put(store, std::to_string(index), Bytes(64_KiB));
    store.commit({.extra = std::string(500'000, 'x')});
    store.close();
    EXPECT_EQ(open_store({small, large}).ids().size(), 1000);
  });
}

TEST_F(FullDrive, AsTheFirstOfTwoItStillTakesAnOptimizersCheckpoints) {
  with_small_drive([this] {
    options.paths = {small, large};
    open();
    add("w", 3'000'000);
    for (int step = 0; step < 6; ++step) {
      train("w");
      swapper->checkpoint({.extra = std::string(200'000, 'x')}).wait();
    }
    open();
    add("w", 3'000'000);
    EXPECT_EQ(swapper->resume()->checkpoint.step, 6);
  });
}

TEST_F(FullDrive, WhatWasPutBeforeItFilledCanBeCommitted) {
  with_small_drive([this] {
    std::size_t count = 0;
    Store store = open_store({small});
    EXPECT_TRUE(fails_with(ErrorCode::no_space, {"swapline.data"}, [&] {
      for (; count < 10'000; ++count) put(store, "layer." + std::to_string(count), Bytes(4_KiB));
    }));
    store.close();
    EXPECT_GT(count, 3800);
    EXPECT_EQ(open_store({small}).ids().size(), count);
  });
}

TEST_F(FullDrive, AReopenedStoreLeavesRoomForAllThatItHolds) {
  with_small_drive([this] {
    const std::string extra(1_MiB, 'x');
    open_store({small}).commit({.extra = extra});
    Store store = open_store({small});
    EXPECT_TRUE(fails_with(ErrorCode::no_space, {"swapline.data"}, [&] {
      for (int index = 0; index < 1000; ++index) put(store, std::to_string(index), Bytes(64_KiB));
    }));
    store.commit({.extra = extra});
    EXPECT_GT(store.ids().size(), 200);
  });
}

TEST_F(FullDrive, ACommitTakesRoomBackFromTheDataFile) {
  with_small_drive([this] {
    Store store = open_store({small});
    put(store, "kept", {1, 2, 3});
    put(store, "erased", Bytes(8_MiB));
    store.erase("erased");
    write_file(small / "someone else's", Bytes(fs::space(small).available));
    store.close();
    Store reopened = open_store({small});
    EXPECT_EQ(get(reopened, "kept"), (Bytes{1, 2, 3}));
  });
}

}  // namespace
}  // namespace swapline::testing
