#include <cerrno>
#include <cstring>
#include <fstream>

#include "tests/safetensors/fixture.hpp"
#include "tests/support/faults.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/property.hpp"

namespace swapline::testing {
namespace {

using ::testing::ElementsAre;

class SafetensorsReading : public ::testing::Test {
 protected:
  TempDir dir;
  fs::path file = dir / "w.safetensors";
};

std::uint64_t resident_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::uint64_t kibibytes = 0;
  for (std::string word; status >> word && word != field;) continue;
  status >> kibibytes;
  return kibibytes * 1_KiB;
}

TEST_F(SafetensorsReading, EveryElementTypeComesBack) {
  std::vector<TensorSpec> specs = {{"scalar", DType::f64, {}}, {"empty", DType::f32, {3, 0}}};
  for (unsigned code = 0; code < dtype_count; ++code) {
    const auto dtype = static_cast<DType>(code);
    if (dtype != DType::c128) specs.push_back({std::string(name_of(dtype)), dtype, {37, 100}});
  }
  const Contents saved = save_random(dir / "shards", specs, {.shard_size = 20'000});
  EXPECT_TRUE(read_all(dir / "shards") == saved);
  const SafetensorsReader reader(dir / "shards/model.safetensors.index.json");
  for (const TensorSpec& spec : specs) {
    EXPECT_EQ(reader.info(spec.name).dtype, spec.dtype);
    EXPECT_EQ(reader.info(spec.name).shape, spec.shape);
  }
}

RC_GTEST_PROP(SafetensorsSplits, AShareIsTheElementsThatItsRankOwns, ()) {
  const TempDir dir;
  const auto ranks = pick(1U, 5U);
  const Shape shape = {pick(0UL, 9UL), pick({1UL, 7UL, 300UL}), pick({1UL, 5UL, 700UL})};
  const auto dimension = pick(0U, 2U);
  const bool is_flat = one_in(4);
  std::vector<float> values(count_of(shape));
  std::iota(values.begin(), values.end(), 0.0F);
  const auto bytes = std::as_bytes(std::span(values));
  Bytes data(bytes.size());
  std::ranges::transform(bytes, data.begin(),
                         [](std::byte byte) { return std::to_integer<std::uint8_t>(byte); });
  // The padding leaves the data at any alignment.
  write_raw(dir / "w.safetensors",
            R"({"w":{"dtype":"F32","shape":)" + describe(DType::f32, shape).substr(3) +
                R"(,"data_offsets":[0,)" + std::to_string(data.size()) + "]}}" +
                std::string(pick(0, 7), ' '),
            data);
  if (one_in(2)) evict(dir / "w.safetensors");

  SafetensorsReader reader(dir.path(), {.memory = 4_MiB});
  const Share share{is_flat ? Split::flat() : Split{Split::Kind::along, dimension},
                    pick(0U, ranks - 1), ranks};
  const std::uint64_t extent = is_flat ? values.size() : shape[dimension];
  const std::uint64_t inner = is_flat ? 1 : count_of({shape.begin() + dimension + 1, shape.end()});
  std::vector<float> expected;
  for (std::size_t at = 0; at < values.size(); ++at) {
    if (at / inner % extent / ((extent + ranks - 1) / ranks) == share.rank)
      expected.push_back(values[at]);
  }
  require(same(read_floats(reader, share), expected));
  std::vector<double> wide(expected.size());
  reader.read("w", {wide.data(), DType::f64, {wide.size()}}, share).wait();
  require(same(wide, std::vector<double>(expected.begin(), expected.end())));
}

TEST_F(SafetensorsReading, EachRankGetsItsShareOfQAndKAndV) {
  save_counting(file, {16});  // Heads of two elements: four of queries, two of keys and of values.
  SafetensorsReader reader(file);
  const Split qkv = Split::rows({4, 2, 2});
  EXPECT_THAT(read_floats(reader, {qkv, 0, 2}), ElementsAre(0, 1, 2, 3, 8, 9, 12, 13));
  EXPECT_THAT(read_floats(reader, {qkv, 1, 2}), ElementsAre(4, 5, 6, 7, 10, 11, 14, 15));
  EXPECT_THAT(read_floats(reader, {qkv, 1, 4}), ElementsAre(2, 3, 8, 9, 12, 13));
  EXPECT_THAT(read_floats(reader, {qkv, 2, 4}), ElementsAre(4, 5, 10, 11, 14, 15));

  save_counting(file, {2, 6});
  SafetensorsReader by_columns(file);
  EXPECT_THAT(read_floats(by_columns, {Split::columns({2, 2, 2}), 1, 2}),
              ElementsAre(1, 3, 5, 7, 9, 11));
}

TEST_F(SafetensorsReading, AnImpossibleRequestIsRefusedBeforeAnythingIsWritten) {
  save_random(file, {{"w", DType::f32, {12, 2}}, {"i", DType::i32, {24}}, {"p", DType::f4, {6}}});
  SafetensorsReader reader(file);
  std::vector<float> good(24, 7);
  std::vector<float> other(24);
  const auto refuses = [&](const std::string& words, const ReadItem& item) {
    const std::vector<ReadItem> batch = {{"w", view_of(good)}, item};
    return fails_with(ErrorCode::invalid_argument, {in_quotes(item.name), words},
                      [&] { reader.read(batch); });
  };
  const TensorView out = view_of(other);
  EXPECT_TRUE(refuses("destination is f32[2, 12]", {"w", {out.data, DType::f32, {2, 12}}}));
  EXPECT_TRUE(refuses("share is f32[6, 2]", {"w", out, {Split::rows(), 0, 2}}));
  EXPECT_TRUE(refuses("no rank 2 of 2", {"w", out, {Split::flat(), 2, 2}}));
  EXPECT_TRUE(refuses("no dimension 2", {"w", out, {{Split::Kind::along, 2}, 0, 2}}));
  EXPECT_TRUE(refuses("not 3 + 2 equal heads", {"w", out, {Split::rows({3, 2}), 0, 1}}));
  EXPECT_TRUE(refuses("3 heads do not divide", {"w", out, {Split::rows({6, 3, 3}), 0, 2}}));
  EXPECT_TRUE(refuses("1 heads do not divide", {"w", out, {Split::rows({1, 1}), 0, 2}}));
  EXPECT_TRUE(refuses("from i32 to f32", {"i", out}));
  EXPECT_TRUE(refuses("on a byte", {"p", {out.data, DType::f4, {3}}, {Split::flat(), 0, 2}}));
  EXPECT_TRUE(refuses("no memory", {"w", {nullptr, DType::f32, {24}}}));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"\"w\"", "pass the end"},
                         [&] { reader.read_range("w", 1, out); }));
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"\"x\"", "w.safetensors"},
                         [&] { reader.read("x", out); }));
  EXPECT_THAT(good, ::testing::Each(7));
}

TEST_F(SafetensorsReading, ARankReadsOnlyItsShare) {
  const std::uint64_t total = save_counting(file, {96, 49152}).size() * sizeof(float);
  for (const Split& split : {Split::flat(), Split::rows(), Split::columns(), Split::rows({8, 4, 4}),
                             Split::columns({4, 4, 4})}) {
    SafetensorsReader reader(file);
    read_floats(reader, {split, 1, 4});
    EXPECT_EQ(reader.bytes_read(), total / 4);
  }
}

TEST_F(SafetensorsReading, ARangeIsConvertedAsConvertDoes) {
  std::vector<float> values = save_counting(file, {1001, 1001});
  SafetensorsReader reader(file, {.memory = 4_MiB});
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f8_e4m3}) {
    const std::uint64_t count = 900'001;
    Bytes loaded(bytes_of(dtype, count));
    Bytes expected(loaded.size());
    convert(view_of(std::span(values).subspan(13, count)), {expected.data(), dtype, {count}});
    reader.read_range("w", 13, {loaded.data(), dtype, {count}}).wait();
    EXPECT_TRUE(same(loaded, expected));
  }
}

TEST_F(SafetensorsReading, EitherNameOfATiedWeightLoadsIt) {
  const Contents saved =
      save_random(file, {{"embedding", DType::u8, {100}, {"head"}}}, {.metadata = {{"step", "7"}}});
  SafetensorsReader reader(file);
  EXPECT_THAT(reader.names(), ElementsAre("embedding"));
  EXPECT_THAT(reader.aliases(), ElementsAre(std::pair("head", "embedding")));
  EXPECT_THAT(reader.metadata(), ElementsAre(std::pair("format", "pt"), std::pair("step", "7")));
  EXPECT_TRUE(reader.contains("head"));
  EXPECT_TRUE(same(read_bytes(reader, "head"), saved.at("embedding")));
}

TEST_F(SafetensorsReading, ThousandsOfTinyTensorsTakeAFewRequests) {
  if (is_on_tmpfs(dir.path())) GTEST_SKIP() << "cached files bypass the backend";
  std::vector<TensorSpec> specs;
  std::vector<LoadItem> items;
  for (std::uint64_t index = 0; index < 3000; ++index) {
    specs.push_back({std::to_string(index * 7 % 3001), DType::u8, {index % 500}});
    items.insert(items.begin(), {specs.back().name});
  }
  const Contents saved = save_random(file, specs);
  evict(file);
  Faults faults;
  int requests = 0;
  faults.on_request([&](aio::Request&) { return ++requests, std::nullopt; });
  const auto loaded = SafetensorsReader(file, {.io = faults.options()}).load(items);
  EXPECT_THAT(requests, ::testing::AnyOf(1, 2, 3));
  for (std::size_t index = 0; index < items.size(); ++index) {
    const TensorView& view = loaded[index].view;
    ASSERT_TRUE(same_bytes({static_cast<std::byte*>(view.data), view.bytes()},
                           std::as_bytes(std::span(saved.at(items[index].name)))));
  }
}

TEST_F(SafetensorsReading, ADroppedTensorFreesItsMemoryAndSparesItsNeighbours) {
  const Contents saved = save_random(
      file, {{"a", DType::u8, {100}}, {"b", DType::u8, {32_MiB}}, {"c", DType::u8, {100}}});
  const std::vector<LoadItem> items = {{"a"}, {"b"}, {"c"}};
  auto loaded = SafetensorsReader(file).load(items);
  const std::uint64_t before = resident_bytes("VmRSS:");
  loaded[1].memory.reset();
  EXPECT_LT(resident_bytes("VmRSS:"), before - 24_MiB);
  EXPECT_EQ(std::memcmp(loaded[0].view.data, saved.at("a").data(), 100), 0);
  EXPECT_EQ(std::memcmp(loaded[2].view.data, saved.at("c").data(), 100), 0);
}

TEST_F(SafetensorsReading, AShardManyTimesTheBudgetStreamsIntoAStore) {
  const Contents saved = save_random(
      file,
      {{"large", DType::u8, {2, 48_MiB + 5}}, {"small", DType::u8, {3}}, {"none", DType::u8, {0}}});
  Store store({.paths = {dir / "store"}, .memory = 4_MiB});
  SafetensorsReader reader(file, {.memory = 4_MiB});
  const std::vector<LoadItem> items = {{"small"}, {"large"}, {"none"}};
  const std::uint64_t before = resident_bytes("VmRSS:");
  std::uint64_t peak = before;
  reader.load(items, store, [&] { peak = std::max(peak, resident_bytes("VmRSS:")); });
  EXPECT_LT(peak - before, 48_MiB);  // Sanitizers multiply the 8 MiB of the two pools.
  store.close();

  Store reopened({.paths = {dir / "store"}});
  EXPECT_EQ(reopened.info("large").shape, reader.info("large").shape);
  for (const auto& [name, bytes] : saved) EXPECT_TRUE(same(get(reopened, name), bytes));
}

TEST_F(SafetensorsReading, AFailedOrCancelledLoadLeavesTheStoreAsItWas) {
  if (is_on_tmpfs(dir.path())) GTEST_SKIP() << "cached files bypass the backend";
  save_random(file, {{"a", DType::u8, {10}}, {"b", DType::u8, {8_MiB}}});
  evict(file);
  Store store({.paths = {dir / "store"}, .memory = 4_MiB});
  put(store, "a", {1, 2, 3});
  Faults faults;
  SafetensorsReader reader(file, {.memory = 4_MiB, .io = faults.options()});
  const std::vector<LoadItem> items = {{"a"}, {"b"}};
  EXPECT_THROW(reader.load(items, store, [] { throw std::range_error("stop"); }), std::range_error);
  faults.on_request([](aio::Request& request) {
    return request.offset > 5_MiB ? std::optional<std::int64_t>(-EIO) : std::nullopt;
  });
  EXPECT_TRUE(fails_with(ErrorCode::io, {"w.safetensors"}, [&] { reader.load(items, store); }));
  EXPECT_TRUE(fails_with(ErrorCode::io, {"w.safetensors"}, [&] { reader.load(items); }));
  EXPECT_EQ(store.ids().size(), 1);
  EXPECT_THAT(get(store, "a"), ElementsAre(1, 2, 3));
}

TEST_F(SafetensorsReading, AShardThatShrinksWhileOpenIsAnError) {
  for (const bool is_cached : {false, true}) {
    save_counting(file, {100'000});
    if (is_cached) read_file(file);
    SafetensorsReader reader(file);
    fs::resize_file(file, 300'000);
    EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"w.safetensors"}, [&] { read_floats(reader); }));
  }
}

TEST_F(SafetensorsReading, OffsetsPassFourGibibytes) {
  write_raw(file, R"({"w":{"dtype":"U8","shape":[5368709120],"data_offsets":[0,5368709120]}})", {});
  fs::resize_file(file, fs::file_size(file) + 5_GiB - 3);
  std::ofstream(file, std::ios::app) << "end";
  Bytes last(4);
  SafetensorsReader(file).read_range("w", 5_GiB - 4, view_of(last)).wait();
  EXPECT_THAT(last, ElementsAre(0, 'e', 'n', 'd'));
}

class SafetensorsOnGpu : public EachGpu {};
INSTANTIATE_TEST_SUITE_P(Gpus, SafetensorsOnGpu, all_gpus(), name_of_param);

TEST_P(SafetensorsOnGpu, SharesPassThroughASmallPoolBothWays) {
  std::vector<float> values = random_floats(3001 * 3000, 1);
  SafetensorsWriter writer(dir.path(), {{"w", DType::f64, {3001, 3000}}},
                           {.memory = 4_MiB, .io = io()});
  writer.write("w", upload(values.data() + 5, DType::f32, values.size() - 5).view, 5);
  writer.write("w", upload(values.data(), DType::f32, 5).view);
  writer.finish();

  SafetensorsReader reader(dir.path(), {.memory = 4_MiB, .io = io()});
  EXPECT_TRUE(same(read_floats(reader), values));
  const Share share{Split::columns({4, 2}), 1, 2};
  const std::vector<float> expected = read_floats(reader, share);
  const Array out = upload(values.data(), DType::f32, expected.size());
  reader.read("w", out.view, share).wait();
  const Bytes loaded = download(out);
  EXPECT_TRUE(same_bytes(std::as_bytes(std::span(loaded)), std::as_bytes(std::span(expected))));
}

TEST_P(SafetensorsOnGpu, WeightsKeptOnTheHostNeverOpenTheGpu) {
  save_counting(dir.path(), {1000});
  SafetensorsReader reader(dir.path(), {.io = io()});
  const auto uses_gpu = [&] {
    return std::ranges::contains(reader.report().capabilities, "GPU", &Capability::name);
  };
  const LoadItem item{"w"};
  EXPECT_TRUE(reader.load({&item, 1}).front().view.place.on_host());
  EXPECT_FALSE(uses_gpu());
  reader.read("w", upload(Bytes(4000).data(), DType::f32, 1000).view).wait();
  EXPECT_TRUE(uses_gpu());
}

}  // namespace
}  // namespace swapline::testing
