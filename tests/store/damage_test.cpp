// Damage is always noticed and named, and it reaches no further than the bytes that it struck.

#include <cstring>
#include <map>

#include "swapper/store/checksum.hpp"
#include "swapper/store/encoding.hpp"
#include "tests/optimizer/fixture.hpp"
#include "tests/support/manifests.hpp"
#include "tests/support/rank_threads.hpp"

namespace swapline::testing {
namespace {

constexpr std::size_t version_offset = 8;

/// Makes a file's frame what the next version would have written, checksum included.
void make_newer(const fs::path& file) {
  Bytes bytes = read_file(file);
  bytes[version_offset] = store::format_version + 1;
  std::uint64_t covered = 0;
  std::memcpy(&covered, &bytes[version_offset + 4], sizeof covered);
  covered += version_offset + 4 + sizeof covered;
  const std::uint64_t checksum = store::checksum_of(bytes.data(), covered);
  std::memcpy(&bytes[covered], &checksum, sizeof checksum);
  write_file(file, bytes);
}

auto contents_of(const fs::path& directory) {
  std::map<fs::path, std::pair<Bytes, fs::file_time_type>> contents;
  for (const auto& entry : fs::directory_iterator(directory))
    contents[entry] = {read_file(entry), entry.last_write_time()};
  return contents;
}

class Damage : public SwapperTest {
 protected:
  /// Leaves a snapshot, log entries, saved weights, stored weights and a tensor.
  void save_some_of_everything() {
    options.log_length = 4;
    reopen();
    put(swapper->tensors(), "tensor", random_bytes(40, 1));
    const Bytes frozen = random_bytes(20, 2);
    swapper->write_weights("stored", {frozen.data(), DType::u8, {frozen.size()}});
    for (int step = 0; step < 7; ++step) {
      give_gradient("fp32", DType::f32);
      train("logged");
      swapper->checkpoint().wait();
    }
    swapper.reset();
    ASSERT_GE(extents_in(newest_manifest(dir.path())).size(), 7);
  }

  void reopen() {
    open(Lion{});
    add("logged", 16);
    add("fp32", 16, DType::f32);
    swapper->declare("stored", DType::u8, {20});
    swapper->resume();
  }

  std::optional<Error> error_from_reading_everything() {
    try {
      reopen();
      get(swapper->tensors(), "tensor");
      state_of(*swapper, "fp32", "exp_avg");
      Bytes frozen(20);
      swapper->read_weights("stored", view_of(frozen)).wait();
    } catch (const Error& error) {
      return error;
    }
    return std::nullopt;
  }

  Store open_store() { return Store({.paths = options.paths, .memory = 4_MiB}); }

  /// Returns the first one's manifest.
  fs::path save_two_checkpoints() {
    Store store = open_store();
    put(store, "old", old_value);
    store.commit({.name = "first"});
    fs::path first = newest_manifest(dir.path());
    store.erase("old");
    put(store, "new", new_value);
    return first;
  }

  fs::path data = dir / "swapline.data";
  Bytes old_value = random_bytes(8_KiB, 1);
  Bytes new_value = random_bytes(8_KiB, 2);
};

TEST_F(Damage, AFlipInAnyLiveByteNamesTheFileAndTheId) {
  save_some_of_everything();
  for (const store::ExtentRef& extent : extents_in(newest_manifest(dir.path()))) {
    for (std::uint64_t offset = extent->offset; offset < extent->end(); ++offset) {
      flip_byte(data, offset);
      const std::optional<Error> error = error_from_reading_everything();
      ASSERT_TRUE(error) << offset;
      ASSERT_EQ(error->code(), ErrorCode::corrupt) << error->what();
      ASSERT_EQ(error->file(), data);
      ASSERT_THAT(error->id(), ::testing::AnyOf("logged", "fp32", "stored", "tensor"));
      flip_byte(data, offset);
    }
  }
  EXPECT_FALSE(error_from_reading_everything());
}

TEST_F(Damage, AFlipInAnyByteOfAnOptimizersManifestNamesTheFile) {
  save_some_of_everything();
  const fs::path manifest = newest_manifest(dir.path());
  for (std::uint64_t offset = 0; offset < fs::file_size(manifest); ++offset) {
    flip_byte(manifest, offset);
    const std::optional<Error> error = error_from_reading_everything();
    ASSERT_TRUE(error) << offset;
    ASSERT_EQ(error->file(), manifest);
    ASSERT_THAT(error->what(), ::testing::HasSubstr("damaged"));
    flip_byte(manifest, offset);
  }
  EXPECT_FALSE(error_from_reading_everything());
}

TEST_F(Damage, ANewerHeaderOrManifestIsRefusedUntouchedByEveryWayIn) {
  const fs::path older = save_two_checkpoints();
  fs::copy(older, dir / "live-00000099.manifest");  // Opening would clear this up.
  for (const fs::path& file : {data, newest_manifest(dir.path()), older}) {
    const Bytes original = read_file(file);
    make_newer(file);
    const auto before = contents_of(dir.path());
    const auto is_refused = [&](const std::function<void()>& action) {
      return fails_with(ErrorCode::newer_format, {file, "newer Swapline"}, action);
    };
    EXPECT_TRUE(is_refused([&] { open_store(); }));
    EXPECT_TRUE(is_refused([&] { open(); }));
    EXPECT_TRUE(is_refused([&] { roll_back(options.paths, "first"); }));
    EXPECT_TRUE(file == older || is_refused([&] { StoreReader{options.paths}; }));
    EXPECT_TRUE(contents_of(dir.path()) == before);
    write_file(file, original);
  }
}

TEST_F(Damage, ACutOrDeletedFileNamesAnIdThatItHeld) {
  open();
  add("w", 5000);
  train("w");
  swapper->checkpoint().wait();
  swapper.reset();
  for (const std::uint64_t size : {8_KiB, 100UL}) {
    fs::resize_file(data, size);
    EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"\"w\"", data, "truncated"}, [&] { open(); }));
  }
  fs::remove(data);
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"\"w\"", data}, [&] { open(); }));
}

TEST_F(Damage, ALostSecondDriveNamesAnIdThatItHeld) {
  options.paths = {dir / "a", dir / "b"};
  {
    Store store = open_store();
    put(store, "t", Bytes(20_MiB));
  }
  data = dir / "b/swapline.data";
  fs::resize_file(data, 8_KiB);
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"\"t\"", data}, [&] { open_store(); }));
  fs::remove(data);
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"\"t\"", data}, [&] { open_store(); }));
}

TEST_F(Damage, ACutThatSparesAnOlderCheckpointCanBeRolledBackPast) {
  const fs::path older = save_two_checkpoints();
  fs::resize_file(data, extents_in(older).front()->end());
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"\"new\"", data}, [&] { open_store(); }));
  roll_back(options.paths, "first");
  Store store = open_store();
  EXPECT_TRUE(same(get(store, "old"), old_value));
}

TEST_F(Damage, AFlippedVersionHarmsOnlyItsOwnCheckpoint) {
  const fs::path older = save_two_checkpoints();
  flip_byte(older, version_offset);
  EXPECT_THAT(open_store().checkpoints().front().damage, ::testing::HasSubstr("damaged"));
  flip_byte(older, version_offset);
  flip_byte(newest_manifest(dir.path()), version_offset);
  roll_back(options.paths, "first");
  EXPECT_TRUE(open_store().contains("old"));
}

TEST_F(Damage, AManifestThatComesBackAfterItsBlocksWereUsedAgainHarmsNoOther) {
  const fs::path older = save_two_checkpoints();
  flip_byte(older, 30);
  {
    Store store = open_store();
    put(store, "in its place", new_value);
  }
  flip_byte(older, 30);
  Store store = open_store();
  EXPECT_TRUE(
      fails_with(ErrorCode::corrupt, {older, "used again"}, [&] { store.roll_back("first"); }));
  EXPECT_TRUE(same(get(store, "in its place"), new_value));
}

TEST_F(Damage, ARollbackToDamagedTensorsDeletesNothing) {
  flip_byte(data, extents_in(save_two_checkpoints()).front()->offset);
  const auto before = contents_of(dir.path());
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data}, [&] { roll_back(options.paths, "first"); }));
  EXPECT_TRUE(contents_of(dir.path()) == before);

  Store store = open_store();
  put(store, "uncommitted", old_value);
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data}, [&] { store.roll_back("first"); }));
  EXPECT_EQ(store.checkpoints().size(), 2);
  EXPECT_TRUE(same(get(store, "new"), new_value));
  EXPECT_TRUE(same(get(store, "uncommitted"), old_value));
}

TEST_F(Damage, TheNewestCheckpointIsNotDeletedInFavourOfADamagedOne) {
  flip_byte(data, extents_in(save_two_checkpoints()).front()->offset);
  Store store = open_store();
  const std::uint64_t second = store.checkpoints().back().number;
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data}, [&] { store.delete_checkpoint(second); }));
  store.commit({.name = "third"});
  store.commit({.name = "fourth"});
  store.delete_checkpoint("fourth");
  store.delete_checkpoint(second);
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data}, [&] { store.delete_checkpoint("third"); }));
  store.delete_checkpoint("first");
  EXPECT_EQ(store.checkpoints().size(), 1);
  EXPECT_TRUE(same(get(store, "new"), new_value));
}

TEST_F(Damage, ARollbackToAnOptimizersDamagedCheckpointChangesNothing) {
  save_some_of_everything();
  reopen();
  swapper->checkpoint({.name = "first"}).wait();
  const std::vector<store::ExtentRef> extents = extents_in(newest_manifest(dir.path()));
  train("logged");
  swapper->checkpoint().wait();
  for (const store::ExtentRef& extent : extents) {
    flip_byte(data, extent->offset);
    EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data}, [&] { swapper->roll_back("first"); }));
    flip_byte(data, extent->offset);
    ASSERT_EQ(swapper->checkpoints().size(), 2);
  }
  train("logged");
  EXPECT_EQ(swapper->roll_back("first").checkpoint.step, 7);
}

TEST_F(Damage, NoRankGivesUpACheckpointForOneOfWhichAShareIsDamaged) {
  run_as_ranks(2, [&](const Ranks& ranks) {
    OptimizerSwapper own({.paths = {dir / "job"}, .memory = 4_MiB, .durable = true, .ranks = ranks},
                         AdamW{});
    std::vector<float> values = random_floats(100, 1);
    own.add("w", view_of(values));
    own.resume();
    own.checkpoint({.name = "first"}).wait();
    const fs::path share = dir / "job/rank-1";
    if (ranks.rank == 1)
      flip_byte(share / "swapline.data", extents_in(newest_manifest(share)).front()->offset);
    values[0] = 7;
    own.checkpoint({.name = "second"}).wait();
    EXPECT_TRUE(fails_with(ErrorCode::corrupt, {share}, [&] { own.roll_back("first"); }));
    EXPECT_TRUE(fails_with(ErrorCode::corrupt, {share}, [&] { own.delete_checkpoint("second"); }));
    EXPECT_EQ(own.checkpoints().back().name, "second");
    EXPECT_EQ(own.roll_back("second").checkpoint.name, "second");
    EXPECT_EQ(values[0], 7);
  });
}

TEST_F(Damage, ARollbackChecksExtentsThatAreLargerThanItsStaging) {
  options.memory = 1_GiB;
  options.tile_elements = 2_MiB;
  open();
  add("w", 2_MiB);
  train("w");
  swapper->checkpoint({.name = "first"}).wait();
  swapper.reset();
  const store::ExtentRef largest = std::ranges::max(extents_in(newest_manifest(dir.path())), {},
                                                    [](const auto& one) { return one->size; });
  ASSERT_GT(largest->size, 16_MiB);
  roll_back(options.paths, "first");
  flip_byte(data, largest->end() - 1);
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data}, [&] { roll_back(options.paths, "first"); }));
}

TEST_F(Damage, ADirectoryThatWasThereAlreadyHasItsNameSyncedToo) {
  options.paths = {dir / "made/before"};
  fs::create_directories(options.paths[0]);
  open();
  EXPECT_THAT(faults.take_calls(), ::testing::IsSupersetOf<std::string>(
                                       {"sync made", "sync " + dir.path().filename().native()}));
}

}  // namespace
}  // namespace swapline::testing
