#include <cerrno>

#include "tests/inspect/fixture.hpp"

namespace swapline::testing {
namespace {

using inspect::Health;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

std::vector<std::string> names_of(const Health& health) {
  std::vector<std::string> names;
  for (const auto& one : health.checkpoints) names.push_back(one.info.name);
  return names;
}

std::uint64_t offset_of(const fs::path& file, const Bytes& wanted) {
  const Bytes all = read_file(file);
  return std::ranges::search(all, wanted).begin() - all.begin();
}

class Checkpoints : public ::testing::Test {
 protected:
  /// "kept" is in both checkpoints, and "late" only in the second.
  void make_store() {
    Store writer({.paths = {store_path}});
    put(writer, "kept", kept);
    for (int index = 0; index < 50; ++index)
      put(writer, std::to_string(index), random_bytes(33, index));
    writer.commit({.name = "old", .extra = "extra"});
    put(writer, "late", late);
    writer.commit({.name = "new"});
  }

  inspect::Target at(const std::string& name) const { return {{store_path}, name}; }

  TempDir dir;
  Faults faults;
  fs::path store_path = dir / "store";
  fs::path data = store_path / "swapline.data";
  inspect::Target store{{store_path}};
  Bytes kept = random_bytes(5_MiB + 3, 100);
  Bytes late = random_bytes(1000, 101);
};

TEST_F(Checkpoints, VerifyNamesTheDamagedIdAndTheNewestWholeCheckpoint) {
  make_store();
  Health health = inspect::verify(store);
  EXPECT_THAT(health.damage, IsEmpty());
  EXPECT_EQ(health.bytes_checked, kept.size() + late.size() + 50 * 33);
  EXPECT_EQ(health.checkpoints.back().own_bytes, late.size());

  flip_byte(data, offset_of(data, late) + 999);
  health = inspect::verify(store);
  ASSERT_EQ(health.damage.size(), 1);
  EXPECT_EQ(health.damage[0].id, "late");
  EXPECT_EQ(health.damage[0].file, data);
  EXPECT_THAT(health.damage[0].checkpoints, ElementsAre(health.checkpoints[1].info.number));
  EXPECT_EQ(health.newest_whole()->name, "old");
  EXPECT_THAT(inspect::verify(at("old")).damage, IsEmpty());

  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"\"late\"", "checksum"},
                         [&] { inspect::copy_checkpoint(store, dir / "copy"); }));
  EXPECT_THAT(names_in(dir.path()), ElementsAre("store"));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"no other checkpoint is whole"},
                         [&] { inspect::delete_checkpoint(at("old")); }));
  EXPECT_EQ(inspect::roll_back_job(at("old")).at(0).name, "new");
  EXPECT_THAT(inspect::verify(store).damage, IsEmpty());
}

TEST_F(Checkpoints, ABadSectorSpoilsOnlyWhatLiesInIt) {
  make_store();
  const std::uint64_t bad =
      offset_of(data, Bytes(kept.begin() + 2_MiB + 8192, kept.end() - 3_MiB + 9000));
  faults.on_request([&](aio::Request& request) -> std::optional<std::int64_t> {
    const bool covers = request.offset <= bad && bad < request.offset + request.size;
    return covers && request.file->path() == data ? std::optional(-EIO) : std::nullopt;
  });
  const Health health = inspect::verify(store, {.io = faults.options()});
  ASSERT_EQ(health.damage.size(), 1);
  EXPECT_EQ(health.damage[0].id, "kept");
  EXPECT_EQ(health.damage[0].checkpoints.size(), 2);
  EXPECT_FALSE(health.newest_whole());
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"not whole", "\"kept\""},
                         [&] { inspect::roll_back_job(at("old"), {.io = faults.options()}); }));
  EXPECT_EQ(inspect::list_checkpoints(store).checkpoints.size(), 2);
}

TEST_F(Checkpoints, AnyByteOfAManifestIsCaughtAndTheOlderCheckpointIsSaved) {
  make_store();
  const fs::path manifest = newest_manifest(store_path);
  for (const std::uint64_t offset : {0UL, 9UL, 14UL, 100UL, fs::file_size(manifest) - 1}) {
    flip_byte(manifest, offset);
    const Health health = inspect::verify(store);
    ASSERT_EQ(health.damage.size(), 1) << offset;
    EXPECT_EQ(health.damage[0].file, manifest);
    EXPECT_EQ(health.newest_whole()->name, "old");
    flip_byte(manifest, offset);
  }
  flip_byte(manifest, 100);
  inspect::copy_checkpoint(at("old"), dir / "copy");
  const std::uint64_t number = inspect::list_checkpoints(store).checkpoints.back().info.number;
  inspect::delete_checkpoint({{store_path}, number});
  for (const fs::path& path : {dir / "copy", store_path}) {
    Store opened({.paths = {path}});
    EXPECT_TRUE(same(get(opened, "kept"), kept));
    EXPECT_EQ(get(opened, "49"), random_bytes(33, 49));
    EXPECT_EQ(opened.extra(), "extra");
    EXPECT_FALSE(opened.contains("late"));
  }
}

TEST_F(Checkpoints, ATruncatedOrMissingDataFileIsDamage) {
  make_store();
  fs::resize_file(data, offset_of(data, late) + 1);
  const Health health = inspect::verify(store);
  EXPECT_EQ(health.damage.back().id, "late");
  EXPECT_THAT(health.damage.back().problem, HasSubstr("truncated"));
  fs::remove(data);
  const Store scratch({.paths = {store_path}, .durable = false});  // Must not stand in for it.
  EXPECT_EQ(inspect::verify(store).damage.at(0).file, data);
}

TEST_F(Checkpoints, ARunningStoreIsCopiedButNotChanged) {
  make_store();
  Store running({.paths = {store_path}});
  EXPECT_TRUE(
      fails_with(ErrorCode::locked, {"in use"}, [&] { inspect::roll_back_job(at("old")); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::locked, {"in use"}, [&] { inspect::delete_checkpoint(at("old")); }));
  inspect::Settings overtaken;
  overtaken.progress = [&](std::uint64_t, std::uint64_t) {
    for (std::uint64_t round = 0; round < 3; ++round) {
      put(running, "kept", random_bytes(kept.size(), round));
      running.commit({.name = round == 0 ? "old" : "new"});
    }
  };
  inspect::copy_checkpoint(store, dir / "copy", overtaken);
  Store copy({.paths = {dir / "copy"}});
  EXPECT_TRUE(same(get(copy, "kept"), kept));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"exists already"},
                         [&] { inspect::copy_checkpoint(store, dir / "copy"); }));
}

TEST_F(Checkpoints, ACopyAppearsWholeOrNotAtAll) {
  train_job({store_path}, 2, {3});
  for (int spared = 0; !fs::exists(dir / "copy"); ++spared) {
    faults.on_call([left = spared](const std::string&) mutable { return left-- == 0 ? EIO : 0; });
    try {
      inspect::copy_checkpoint(store, dir / "copy", {.memory = 16_MiB, .io = faults.options()});
    } catch (const Error& error) {
      EXPECT_EQ(error.system_errno(), EIO);
      EXPECT_TRUE(fs::exists(dir / "copy") || names_in(dir.path()).size() == 1);
    }
  }
  EXPECT_THAT(names_in(dir.path()), ElementsAre("copy", "store"));
  EXPECT_THAT(inspect::compare(store, {{dir / "copy"}}).differences, IsEmpty());
}

TEST_F(Checkpoints, ACopyOfAJobOnTwoDrivesGoesOnAsTheJobWould) {
  const Bytes expected = train_job({store_path, dir / "second"}, 2, {2, 5});
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"drive 1", "not among the paths"},
                         [&] { inspect::verify({{dir / "second"}}); }));
  inspect::copy_checkpoint(at("at 2"), dir / "copy");
  inspect::copy_checkpoint(at("at 2"), dir / "again");
  inspect::copy_checkpoint({{store_path / "rank-0"}, "at 2"}, dir / "parts/rank-0");
  inspect::copy_checkpoint({{store_path / "rank-1"}, "at 2"}, dir / "parts/rank-1");
  fs::remove_all(store_path);
  fs::remove_all(dir / "second");
  EXPECT_TRUE(same(train_job({dir / "copy"}, 2, {5}), expected));
  EXPECT_TRUE(same(train_job({dir / "again"}, 3, {5}), expected));
  EXPECT_TRUE(same(train_job({dir / "parts"}, 2, {5}), expected));
}

TEST_F(Checkpoints, AnInterruptedRollbackOrDeletionLeavesAJobThatResumes) {
  const Bytes expected = train_job({dir / "original"}, 2, {1, 2, 3});
  const std::vector<std::string> after_rollback = {"at 1"};
  const std::vector<std::string> after_deletion = {"at 1", "at 2"};
  for (const bool rolls_back : {true, false}) {
    const auto act = [&](const IoOptions& io) {
      rolls_back ? void(inspect::roll_back_job(at("at 1"), {.memory = 16_MiB, .io = io}))
                 : void(inspect::delete_checkpoint(at("at 3"), {.memory = 16_MiB, .io = io}));
    };
    for (int spared = 0, interrupted = 1; interrupted > 0; ++spared) {
      fs::copy(dir / "original", store_path, fs::copy_options::recursive);
      faults.on_call([left = spared](const std::string&) mutable { return left-- <= 0 ? EIO : 0; });
      try {
        act(faults.options());
        interrupted = 0;
      } catch (const Error&) {
        fs::copy(store_path, dir / "resumed", fs::copy_options::recursive);
        EXPECT_TRUE(same(train_job({dir / "resumed"}, 2, {3}), expected));
        fs::remove_all(dir / "resumed");
        if (rolls_back || names_of(inspect::list_checkpoints(store)).size() == 3) act({});
      }
      for (const fs::path& path : {store_path, store_path / "rank-1"})
        EXPECT_EQ(names_of(inspect::verify({{path}})),
                  rolls_back ? after_rollback : after_deletion);
      fs::remove_all(store_path);
    }
  }
}

TEST_F(Checkpoints, RanksAreMatchedAndOnlyChangedTogether) {
  train_job({store_path}, 1, {1});
  const Bytes expected = train_job({store_path}, 3, {2, 3, 4});
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"one rank's store"},
                         [&] { inspect::roll_back_job({{store_path / "rank-1"}, "at 2"}); }));
  fs::remove(newest_manifest(store_path / "rank-2"));
  Health health = inspect::verify(store);
  EXPECT_THAT(health.damage, IsEmpty());
  EXPECT_THAT(health.checkpoints.back().missing_ranks, ElementsAre(2));
  EXPECT_EQ(inspect::copy_checkpoint(store, dir / "copy").info.name, "at 3");

  flip_byte(newest_manifest(store_path / "rank-1"), 50);
  fs::remove(store_path / "rank-2/swapline.data");
  health = inspect::verify(store);
  EXPECT_EQ(health.damage.size(), 2);
  EXPECT_EQ(health.newest_whole()->name, "at 1");
  EXPECT_EQ(inspect::roll_back_job(at("at 1")).size(), 3);
  EXPECT_TRUE(same(train_job({store_path}, 1, {4}), expected));
}

}  // namespace
}  // namespace swapline::testing
