#include <sys/stat.h>

#include <atomic>
#include <cerrno>
#include <random>
#include <thread>

#include "swapper/safetensors/header.hpp"
#include "tests/safetensors/fixture.hpp"
#include "tests/support/faults.hpp"

namespace swapline::testing {
namespace {

using ::testing::ElementsAre;

/// A checkpoint of two shards: "a" and "b" in the first, and "c" in the second.
class SafetensorsFiles : public ::testing::Test {
 protected:
  Contents save(std::uint64_t shard_size, std::uint64_t seed, const IoOptions& io = {}) {
    return save_random(folder, specs, {.shard_size = shard_size, .memory = 4_MiB, .io = io}, seed);
  }

  auto refuses(ErrorCode code, std::initializer_list<std::string> words) {
    return fails_with(code, words, [&] { const SafetensorsReader reader(folder); });
  }

  void write_index(const std::string& more) {
    write_text(folder / index_name, R"({"weight_map": {"a": ")" + first_shard + "\"" + more + "}}");
  }

  static std::string line(const std::string& tensor, const std::string& file) {
    return ", \"" + tensor + "\": \"" + file + "\"";
  }

  const std::string index_name = "model.safetensors.index.json";
  const std::string first_shard = "model-00001-of-00002.safetensors";
  const std::string second_shard = "model-00002-of-00002.safetensors";

  TempDir dir;
  fs::path folder = dir / "model";
  std::vector<TensorSpec> specs = {
      {"a", DType::u8, {5000}}, {"b", DType::u8, {5000}}, {"c", DType::u8, {5000}}};
  Contents saved = save(10'000, 0);
};

TEST_F(SafetensorsFiles, ABadHeaderIsRefusedWithItsCause) {
  const auto tensor = [](const std::string& name, const std::string& shape, const std::string& at,
                         const std::string& type = "U8") {
    return '"' + name + R"(":{"dtype":")" + type + R"(","shape":[)" + shape +
           R"(],"data_offsets":[)" + at + "]}";
  };
  const std::string good = tensor("c", "8", "0,8");
  std::string many_dimensions;
  for (int axis = 0; axis < 64; ++axis) many_dimensions += "1,";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {tensor("c", "6", "0,6") + "," + tensor("d", "4", "4,8"), R"(overlap: "c" and "d")"},
      {tensor("c", "4", "0,4") + "," + tensor("c", "4", "4,8"), R"(key "c" twice)"},
      {tensor("c", "4", "4,8"), R"(gap of 4 bytes before "c")"},
      {tensor("c", "4", "0,4"), "4 bytes after its last tensor"},
      {tensor("c", "9", "0,9"), "truncated"},
      {tensor("c", "3,3", "0,8"), "u8[3, 3] takes 9"},
      {tensor("c", "17", "0,8", "F4"), "takes 8.5"},
      {tensor("c", "8", "8,0"), "from 8 to 0"},
      {tensor("c", "-8", "0,8"), "whole numbers"},
      {tensor("c", "8.0", "0,8"), "whole numbers"},
      {tensor("c", "[8]", "0,8"), "whole numbers"},
      {tensor("c", "8", "0,8,8"), "two data_offsets"},
      {tensor("c", "4294967296,4294967296", "0,0"), "2^48 elements"},
      {tensor("c", many_dimensions + "8", "0,8"), "64 dimensions"},
      {tensor("c", "8", "0,8", "Q4"), R"(unknown type "Q4")"},
      {tensor("c", "8", "0,8", ""), "unknown type"},
      {R"("c":{"dtype":"U8","dtype":"I8"})", R"(key "dtype" twice in "c")"},
      {R"("c":{"shape":[8],"data_offsets":[0,8]})", "needs a dtype"},
      {R"("c":[])", "described by an object"},
      {R"("c":{"x":)" + std::string(100'000, '['), "nested past the limit"},
      {good + R"(,"__metadata__":{"step":1})", "only text"},
      {good + R"(,"__metadata__":{"k":"1","k":"2"})", R"(key "k" twice)"},
      {good + std::string("}\0", 2), "zero byte"},
      {good + "}{", "invalid JSON"},
      {"\"\xFF\x1B\":1", "invalid JSON"},
  };
  for (const auto& [json, cause] : cases) {
    write_raw(folder / second_shard, "{" + json + "}", Bytes(8));
    EXPECT_TRUE(refuses(ErrorCode::corrupt, {second_shard, cause})) << cause;
  }
}

TEST_F(SafetensorsFiles, WhatOtherWritersAddToAHeaderIsAccepted) {
  write_raw(dir / "other.safetensors",
            R"({"__metadata__":null, "\u00e9/\n":{"extra":[{"shape":1}],"data_offsets":[0,2],)"
            R"("shape":[2],"dtype":"U8"},"":{"dtype":"F32","shape":[0],"data_offsets":[0,0]}} )",
            {4, 2});
  EXPECT_EQ(read_all(dir.path()), (Contents{{"", {}}, {"\xC3\xA9/\n", {4, 2}}}));
}

TEST_F(SafetensorsFiles, AShardThatIsNotWhatItShouldBeIsNamed) {
  const fs::path shard = folder / second_shard;
  for (const std::uint64_t size : {fs::file_size(shard) - 1, 100UL, 7UL, 0UL}) {
    fs::resize_file(shard, size);
    EXPECT_TRUE(refuses(ErrorCode::corrupt, {second_shard, "truncated"}));
  }
  write_file(shard, {0x01, 0xE1, 0xF5, 0x05, 0, 0, 0, 0, '{'});
  fs::resize_file(shard, 200'000'000);
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {second_shard, "100000001 bytes", "limit"}));
  write_text(shard, "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9096\n");
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {second_shard, "git lfs pull"}));
  fs::remove(shard);
  EXPECT_TRUE(refuses(ErrorCode::missing_file, {second_shard}));
  ASSERT_EQ(::mkfifo(shard.c_str(), 0600), 0);
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {second_shard, "not a regular file"}));
}

TEST_F(SafetensorsFiles, AnIndexMustAgreeWithItsShardsAndStayInItsFolder) {
  const std::string all = line("b", first_shard) + line("c", second_shard);
  write_index(all + line("d", second_shard));
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {"\"d\"", second_shard, "lacks", index_name}));
  write_index(line("b", second_shard) + line("c", second_shard));
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {"\"b\"", first_shard, "should not", index_name}));
  write_index(all + line("c", second_shard));
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {index_name, "\"c\" twice"}));
  for (const std::string& outside : {"../model/" + second_shard, "x/../../model/" + second_shard,
                                     (folder / second_shard).native(), std::string("..")}) {
    write_index(line("b", first_shard) + line("c", outside));
    EXPECT_TRUE(refuses(ErrorCode::corrupt, {index_name, "\"c\"", "outside its folder"}));
  }
  write_text(folder / index_name, R"({"metadata": {}})");
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {index_name, "weight_map"}));
  write_text(folder / index_name, std::string("\xFF\xFE{\0}\0", 6));
  EXPECT_TRUE(refuses(ErrorCode::corrupt, {index_name, "UTF-8"}));
  fs::remove(folder / index_name);
  fs::remove(folder / second_shard);
  EXPECT_TRUE(refuses(ErrorCode::missing_file, {first_shard, "but no " + index_name}));
}

TEST_F(SafetensorsFiles, AnIndexMayHaveAByteOrderMarkAndCrlf) {
  std::string text = "\xEF\xBB\xBF";
  for (const char byte : read_file(folder / index_name))
    text += byte == '\n' ? "\r\n" : std::string(1, byte);
  write_text(folder / index_name, text);
  EXPECT_TRUE(read_all(folder) == saved);
}

TEST_F(SafetensorsFiles, LinksAreFollowedAndSavingOverThemSparesTheirTargets) {
  fs::create_directory(dir / "blobs");
  for (const std::string& name : names_in(folder)) {
    const std::string blob = "blobs/" + std::to_string(std::hash<std::string>()(name));
    fs::rename(folder / name, dir / blob);
    fs::create_symlink("../" + blob, folder / name);
  }
  fs::copy(folder, dir / "other", fs::copy_options::copy_symlinks | fs::copy_options::recursive);
  EXPECT_TRUE(read_all(folder) == saved);
  save(10'000, 50);
  EXPECT_TRUE(read_all(dir / "other" / index_name) == saved);
}

TEST_F(SafetensorsFiles, AFolderWithTwoCheckpointsIsNotGuessedAt) {
  const Contents single = save_random(folder / "model.safetensors", {{"x", DType::u8, {1}}});
  EXPECT_TRUE(refuses(ErrorCode::invalid_argument, {"two checkpoints"}));
  fs::remove(folder / first_shard);
  fs::remove(folder / second_shard);
  EXPECT_EQ(read_all(folder), single);  // transformers leaves the index of the shards it deletes.
}

TEST_F(SafetensorsFiles, ADamagedHeaderOrIndexNeverGetsPastItsOwnError) {
  std::mt19937 random(1);
  for (const std::string& name : {first_shard, index_name}) {
    const Bytes good = read_file(folder / name);
    int refused = 0;
    for (int round = 0; round < 2000; ++round) {
      std::string text(good.begin(), good.end());
      text[random() % 200] = "{}[],:\"019-e\\"[random() % 14];
      try {
        if (name == index_name) safetensors::parse_index(text);
        if (name != index_name) safetensors::parse_header(text, text.size());
      } catch (const Error& error) {
        ASSERT_EQ(error.code(), ErrorCode::corrupt);
        ++refused;
      }
    }
    EXPECT_GT(refused, 500);
  }
}

TEST_F(SafetensorsFiles, PiecesComeInAnyOrderFromAnyThread) {
  const Bytes bytes = random_bytes(9'000'001, 1);
  std::vector<std::uint64_t> cuts = {0, 1, 4096, 8191, 8193, 3'000'000, 3'000'003, bytes.size()};
  SafetensorsWriter writer(folder, {{"w", DType::u8, {bytes.size()}, {"tied"}}}, {.memory = 4_MiB});
  {
    std::vector<std::jthread> threads;
    for (const int piece : {5, 2, 6, 0, 3, 1, 4}) {
      threads.emplace_back([&, piece] {
        Bytes own(bytes.begin() + cuts[piece], bytes.begin() + cuts[piece + 1]);
        writer.write(piece % 2 == 0 ? "w" : "tied", view_of(own), cuts[piece]);
        std::ranges::fill(own, 0);
      });
    }
  }
  writer.finish();
  EXPECT_TRUE(same(read_all(folder).at("w"), bytes));
}

TEST_F(SafetensorsFiles, MisusingTheWriterIsRefusedAndLosesNothing) {
  const auto invalid = ErrorCode::invalid_argument;
  const auto begin = [&](const std::vector<TensorSpec>& tensors, const SaveOptions& options = {}) {
    return [=, this] { const SafetensorsWriter writer(dir / "new/out", tensors, options); };
  };
  EXPECT_TRUE(fails_with(ErrorCode::duplicate_id, {"\"a\""},
                         begin({{"a", DType::u8, {}}, {"b", DType::u8, {}, {"a"}}})));
  EXPECT_TRUE(fails_with(invalid, {"reserves"}, begin({{"__metadata__", DType::u8, {}}})));
  EXPECT_TRUE(fails_with(invalid, {"UTF-8"}, begin({{"\xFF", DType::u8, {}}})));
  EXPECT_TRUE(fails_with(invalid, {"\"z\"", "c128"}, begin({{"z", DType::c128, {}}})));
  EXPECT_TRUE(fails_with(invalid, {"tied"}, begin(specs, {.metadata = {{"best", "a"}}})));
  EXPECT_THAT(names_in(dir.path()), ElementsAre("model"));

  Bytes six = {1, 2, 3, 4, 5, 6};
  const TensorView two = {six.data(), DType::u8, {2}};
  SafetensorsWriter writer(folder, {{"w", DType::u8, {2, 3}}});
  EXPECT_TRUE(fails_with(ErrorCode::locked, {"another writer"}, [&] { save(10'000, 1); }));
  writer.write("w", two, 0);
  writer.write("w", two, 4);
  EXPECT_TRUE(fails_with(invalid, {"\"w\"", "already"}, [&] { writer.write("w", two, 1); }));
  EXPECT_TRUE(fails_with(invalid, {"\"w\"", "already"}, [&] { writer.write("w", two, 3); }));
  EXPECT_TRUE(fails_with(invalid, {"\"w\"", "the end"}, [&] { writer.write("w", two, 5); }));
  EXPECT_TRUE(fails_with(invalid, {"u8[3, 2]"},
                         [&] { writer.write("w", {six.data(), DType::u8, {3, 2}}); }));
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"\"x\""}, [&] { writer.write("x", two); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"\"w\"", "2 of 6"}, [&] { writer.finish(); }));
  EXPECT_TRUE(read_all(folder) == saved);
  writer.write("w", two, 2);
  writer.finish();
  EXPECT_THAT(read_all(folder).at("w"), ElementsAre(1, 2, 1, 2, 1, 2));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"finished"}, [&] { writer.write("w", two); }));
}

TEST_F(SafetensorsFiles, NothingOfAnEarlierCheckpointStaysAndNothingElseGoes) {
  const std::string other = "model-ema-00001-of-00002.safetensors";
  write_text(folder / other, "kept");
  in_child([&] {
    const SafetensorsWriter dead(folder, specs, {.shard_size = 1});
    ::_exit(0);
  });
  for (const std::uint64_t shard_size : {10'000, 5000, 15'000, 15'000, 10'000}) {
    saved = save(shard_size, shard_size);
    EXPECT_TRUE(read_all(folder) == saved);
    EXPECT_EQ(names_in(folder).size(), shard_size == 5000 ? 5 : shard_size == 10'000 ? 4 : 2);
  }
  EXPECT_THAT(names_in(folder), ElementsAre(first_shard, second_shard, other, index_name));
}

TEST_F(SafetensorsFiles, ASaveThatFailsAtAnyCallLeavesTheOldCheckpointOrTheNew) {
  const Contents next = save(10'000, 100);
  for (const std::uint64_t shard_size : {10'000, 5000}) {
    bool has_failed = true;
    for (int spared = 0; has_failed; ++spared) {
      save(10'000, 0);
      Faults faults;
      faults.on_call([left = spared](const std::string&) mutable { return left-- > 0 ? 0 : EIO; });
      has_failed = fails_with(ErrorCode::io, {}, [&] { save(shard_size, 100, faults.options()); });
      const Contents found = read_all(folder);
      EXPECT_TRUE(found == next || (has_failed && found == saved)) << spared;
    }
  }
}

TEST_F(SafetensorsFiles, AReaderDuringASaveNeverMixesTwoCheckpoints) {
  specs.clear();
  for (int index = 0; index < 20; ++index) specs.push_back({std::to_string(index), DType::u8, {8}});
  const std::vector<Contents> whole = {save(8, 0), save(8, 100)};
  std::atomic<bool> is_saving = true;
  const std::jthread saver([&] {
    for (int round = 0; round < 10; ++round) save(8, round % 2 == 0 ? 0 : 100);
    is_saving = false;
  });
  while (is_saving) {
    try {
      EXPECT_EQ(std::ranges::count(whole, read_all(folder)), 1);
    } catch (const Error& error) {
      EXPECT_THAT(error.code(), ::testing::AnyOf(ErrorCode::locked, ErrorCode::missing_file));
    }
  }
}

TEST_F(SafetensorsFiles, AFailedWriteIsNeverPublished) {
  Faults faults;
  faults.fail_calls("reserve", ENOSPC);
  EXPECT_TRUE(fails_with(ErrorCode::no_space, {"KiB"}, [&] { save(10'000, 1, faults.options()); }));
  faults.heal();
  {
    SafetensorsWriter writer(dir / "new", {specs[0]}, {.io = faults.options()});
    faults.on_request([](aio::Request&) { return -EIO; });
    writer.write("a", view_of(saved.at("a")));
    EXPECT_TRUE(fails_with(ErrorCode::io, {"model.safetensors"}, [&] { writer.finish(); }));
    faults.heal();
    EXPECT_TRUE(fails_with(ErrorCode::io, {"model.safetensors"}, [&] { writer.finish(); }));
  }
  EXPECT_THAT(names_in(dir.path()), ElementsAre("model"));
  EXPECT_TRUE(read_all(folder) == saved);
}

}  // namespace
}  // namespace swapline::testing
