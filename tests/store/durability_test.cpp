#include <unistd.h>

#include <csignal>

#include "swapper/store/encoding.hpp"
#include "tests/support/faults.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class Durability : public ::testing::Test {
 protected:
  Store open(Retention keep = {}) {
    return Store({.paths = {path}, .memory = 8_MiB, .keep = keep, .io = faults.options()});
  }
  Store open_scratch() { return Store({.paths = {path}, .memory = 4_MiB, .durable = false}); }

  void save_original() {
    Store store = open();
    put(store, "t", original);
  }

  void expect_original() {
    faults.heal();
    Store store = open();
    EXPECT_TRUE(same(get(store, "t"), original));
  }

  TempDir dir;
  fs::path path = dir / "store";
  fs::path data = path / "swapline.data";
  Faults faults;
  Bytes original = random_bytes(3_MiB + 1, 1);
};

TEST_F(Durability, DataThenManifestThenDirectoryAreSyncedBeforeTheOldOneGoes) {
  Store store = open();
  put(store, "t", original);
  faults.take_calls();
  store.commit();
  EXPECT_THAT(faults.take_calls(),
              ElementsAre("sync swapline.data", "remove swapline.draft", "sync swapline.draft",
                          "rename checkpoint-00000001.manifest", "sync store",
                          "remove checkpoint-00000000.manifest", "sync store"));
}

TEST_F(Durability, ACrashKeepsTheLastCommitHoweverMuchWasWrittenSince) {
  in_child([this] {
    Store store = open();
    put(store, "t", original);
    store.commit({.extra = "position 7"});
    for (int round = 0; round < 10; ++round) put(store, "t", random_bytes(3_MiB, round + 2));
    put(store, "new", {1});
    ::_exit(0);
  });
  Store store = open();
  EXPECT_TRUE(same(get(store, "t"), original));
  EXPECT_FALSE(store.contains("new"));
  EXPECT_EQ(store.extra(), "position 7");
}

TEST_F(Durability, AnExceptionThatUnwindsCommitsNothing) {
  save_original();
  const auto fail_midway = [this] {
    Store store = open();
    put(store, "t", {1});
    throw std::runtime_error("the application failed");
  };
  EXPECT_THROW(fail_midway(), std::runtime_error);
  expect_original();
}

TEST_F(Durability, CreationThatStopsAtAnyCallCanBeRepeated) {
  for (int spared = 0;; ++spared) {
    const TempDir fresh;
    faults.on_call([left = spared](const std::string&) mutable { return left-- > 0 ? 0 : EIO; });
    const StoreOptions options{
        .paths = {fresh / "a", fresh / "b"}, .memory = 4_MiB, .io = faults.options()};
    const bool failed = fails_with(ErrorCode::io, {}, [&] { Store{options}; });
    faults.heal();
    EXPECT_THAT(Store(options).ids(), IsEmpty());
    if (!failed) break;
  }
}

TEST_F(Durability, AFlippedDataByteNamesTheIdAndTheFile) {
  save_original();
  for (const std::uint64_t offset : {4096UL, 2_MiB, 4096 + 3_MiB}) {
    flip_byte(data, offset);
    Store store = open();
    try {
      get(store, "t");
      ADD_FAILURE() << "a flip at " << offset << " went unseen";
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::corrupt);
      EXPECT_EQ(error.id(), "t");
      EXPECT_EQ(error.file(), data);
    }
    flip_byte(data, offset);
  }
}

TEST_F(Durability, AFlipAnywhereInTheManifestOrTheHeaderIsCaught) {
  save_original();
  const fs::path manifest = newest_manifest(path);
  const auto expect_caught = [&](const fs::path& file, std::uint64_t offset) {
    flip_byte(file, offset);
    const bool in_version = offset >= 8 && offset < 12;
    EXPECT_TRUE(fails_with(in_version ? ErrorCode::newer_format : ErrorCode::corrupt,
                           {file.filename(), "damaged"}, [&] { open(); }))
        << offset;
    flip_byte(file, offset);
  };
  for (std::uint64_t offset = 0; offset < fs::file_size(manifest); ++offset)
    expect_caught(manifest, offset);
  for (std::uint64_t offset = 0; offset < 4096; offset += offset < 64 ? 1 : 503)
    expect_caught(data, offset);
  expect_original();
}

TEST_F(Durability, ANewerFormatIsRefusedUntouched) {
  save_original();
  Bytes manifest = read_file(newest_manifest(path));
  manifest[8] = store::format_version + 1;
  write_file(path / "checkpoint-00000009.manifest", manifest);
  write_file(path / "live-00000010.manifest", manifest);
  const auto names = names_in(path);
  const Bytes bytes = read_file(data);
  EXPECT_TRUE(fails_with(ErrorCode::newer_format, {"format version", "newer"}, [&] { open(); }));
  EXPECT_EQ(names_in(path), names);
  EXPECT_TRUE(same(read_file(data), bytes));
}

TEST_F(Durability, ATruncatedOrMissingFileIsNeverAFreshStart) {
  save_original();
  const fs::path manifest = newest_manifest(path);
  fs::rename(manifest, dir / "aside");
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"manifest is missing"}, [&] { open(); }));
  fs::rename(dir / "aside", manifest);
  for (const std::uint64_t size : {2_MiB, 100UL, 0UL}) {
    fs::resize_file(data, size);
    EXPECT_TRUE(fails_with(ErrorCode::corrupt, {data, "truncated"}, [&] { open(); }));
  }
  fs::remove(data);
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {data}, [&] { open(); }));
}

TEST_F(Durability, AFileCutOrDeletedUnderARunningStoreIsNoticed) {
  for (const bool deleting : {false, true}) {
    fs::remove_all(path);
    Store store = open();
    put(store, "t", original);
    deleting ? void(fs::remove(data)) : fs::resize_file(data, 1_MiB);
    if (!deleting) {
      EXPECT_TRUE(
          fails_with(ErrorCode::corrupt, {"\"t\"", data, "truncated"}, [&] { get(store, "t"); }));
    }
    EXPECT_TRUE(fails_with(deleting ? ErrorCode::missing_file : ErrorCode::corrupt, {data},
                           [&] { store.commit(); }));
  }
}

TEST_F(Durability, AFailedPutLeavesThePreviousValue) {
  Store store = open();
  put(store, "t", original);
  faults.fail_data(Direction::write, EIO, 1);
  EXPECT_TRUE(fails_with(ErrorCode::io, {"\"t\"", data}, [&] { put(store, "t", Bytes(5_MiB)); }));
  Bytes unseen(10);
  store.put("new", view_of(unseen));
  faults.heal();
  EXPECT_TRUE(fails_with(ErrorCode::io, {"\"new\""}, [&] { store.commit(); }));
  EXPECT_FALSE(store.contains("new"));
  EXPECT_TRUE(same(get(store, "t"), original));
}

TEST_F(Durability, AReallyFullDiskNamesThePathAndTheSpace) {
  in_child([this] {
    if (!mount_privately(dir.path(), "tmpfs", "size=8m")) GTEST_SKIP() << "mounting needs root";
    {
      Store store = open();
      put(store, "t", original);
      store.commit();
      EXPECT_TRUE(fails_with(ErrorCode::no_space, {data, "MiB", "No space left"},
                             [&] { put(store, "t", Bytes(20_MiB)); }));
      put(store, "small", {1, 2});
      store.close();
    }
    expect_original();
    EXPECT_TRUE(open().contains("small"));
  });
}

TEST_F(Durability, AFailedSyncIsPermanent) {
  for (const char* call : {"sync swapline.data", "sync swapline.draft", "rename"}) {
    save_original();
    {
      Store store = open();
      put(store, "t", {1});
      faults.fail_calls(call, EIO);
      EXPECT_TRUE(fails_with(ErrorCode::io, {"Input/output"}, [&] { store.commit(); }));
      faults.heal();
      EXPECT_TRUE(fails_with(ErrorCode::io, {"Input/output"}, [&] { store.commit(); }));
      EXPECT_TRUE(fails_with(ErrorCode::io, {"Input/output"}, [&] { put(store, "u", {1}); }));
    }
    expect_original();
  }
}

TEST_F(Durability, ASecondWriterIsRefused) {
  Store first = open();
  EXPECT_TRUE(fails_with(ErrorCode::locked, {path, "another writer"}, [&] { open(); }));
  in_child([this] { EXPECT_TRUE(fails_with(ErrorCode::locked, {path}, [&] { open(); })); });
  put(first, "t", original);
  first.close();
  expect_original();
}

TEST_F(Durability, CheckpointsAreKeptListedRolledBackAndDeleted) {
  const auto named = [](const char* name) { return Field(&CheckpointInfo::name, name); };
  {
    Store store = open({.unnamed = 2, .named = 2});
    std::uint8_t value = 0;
    for (const char* name : {"first", "", "best", "", "other", "", "best"}) {
      put(store, "t", Bytes(1_MiB, ++value));
      store.commit({name, std::to_string(value)});
    }
    EXPECT_THAT(store.checkpoints(),
                ElementsAre(named(""), named("other"), named(""), named("best")));
  }
  Store store = open();
  store.delete_checkpoint(store.checkpoints().front().number);
  store.roll_back("other");
  EXPECT_TRUE(same(get(store, "t"), Bytes(1_MiB, 5)));
  EXPECT_EQ(store.extra(), "5");
  EXPECT_THAT(store.checkpoints(), ElementsAre(named("other")));
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"best"}, [&] { store.roll_back("best"); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"only one"},
                         [&] { store.delete_checkpoint("other"); }));
}

TEST_F(Durability, ADamagedNewestCheckpointIsAnErrorUntilItIsRolledBack) {
  {
    Store store = open();
    put(store, "t", original);
    store.commit({.name = "good"});
    put(store, "t", {1});
  }
  flip_byte(newest_manifest(path), 30);
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {newest_manifest(path)}, [&] { open(); }));
  roll_back({path}, "good");
  expect_original();
}

TEST_F(Durability, AReaderPinsWhatItSees) {
  Store store = open();
  put(store, "t", original);
  store.commit();
  const Bytes before = read_file(data);
  std::optional<StoreReader> reader(std::vector{path});
  EXPECT_TRUE(reader->summary().has_writer);
  for (int round = 0; round < 4; ++round) {
    put(store, "t", random_bytes(3_MiB, round + 2));
    store.commit();
  }
  const auto pinned = [](const Bytes& file) { return Bytes(file.begin(), file.begin() + 3_MiB); };
  EXPECT_TRUE(same(pinned(read_file(data)), pinned(before)));
  EXPECT_THAT(store.checkpoints(), SizeIs(1));
  EXPECT_EQ(reader->info("t").count, original.size());
  reader.reset();
  store.commit();
  EXPECT_THAT(names_in(path), SizeIs(3));
}

TEST_F(Durability, ScratchStoresAreSeparateAndVanish) {
  {
    Store one = open_scratch();
    Store other = open_scratch();
    put(one, "t", {1});
    put(other, "t", {2});
    EXPECT_EQ(get(one, "t"), Bytes{1});
    EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"scratch"}, [&] { one.commit(); }));
  }
  EXPECT_THAT(names_in(path), IsEmpty());
}

TEST_F(Durability, OnlyADeadProcessOfThisHostHasItsScratchReclaimed) {
  in_child([this] {
    Store store = open_scratch();
    put(store, "t", original);
    ::_exit(0);
  });
  const fs::path abandoned = path / names_in(path).at(0);
  const std::string foreign = "swapline-scratch\nanother-host\nanother-boot\n";
  for (const char* name : {"swapline-scratch-foreign", "swapline-scratch-unmarked", "copy"})
    fs::copy(abandoned, path / name);
  write_file(path / "swapline-scratch-foreign/swapline.scratch", {foreign.begin(), foreign.end()});
  fs::remove(path / "swapline-scratch-unmarked/swapline.scratch");
  fs::create_directory_symlink(path / "copy", path / "swapline-scratch-link");

  open_scratch();
  EXPECT_FALSE(fs::exists(abandoned));
  for (const char* name : {"swapline-scratch-foreign", "swapline-scratch-unmarked", "copy"}) {
    EXPECT_TRUE(fs::exists(path / name / "swapline.data")) << name;
  }
}

}  // namespace
}  // namespace swapline::testing
