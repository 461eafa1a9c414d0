#include <cmath>
#include <cstring>
#include <numeric>

#include "swapline/safetensors.hpp"
#include "tests/inspect/fixture.hpp"
#include "tests/optimizer/custom_rules.hpp"

namespace swapline::testing {
namespace {

using inspect::Inspector;
using inspect::Statistics;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Inspecting : public SwapperTest {
 protected:
  inspect::Target target() const { return {{dir.path()}}; }

  TempDir other;
  inspect::Settings small{.memory = 16_MiB};
};

void expect_statistics_of(const std::vector<float>& values, const Statistics& found) {
  SCOPED_TRACE(found.id + " " + found.field);
  const double norm = std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(),
                                                   0.0, std::plus(), std::multiplies<double>()));
  EXPECT_EQ(found.count, values.size());
  EXPECT_EQ(found.min, std::ranges::min(values));
  EXPECT_EQ(found.max, std::ranges::max(values));
  EXPECT_EQ(found.zeros, std::ranges::count(values, 0));
  EXPECT_NEAR(found.norm, norm, norm * 1e-9);
  EXPECT_NEAR(found.mean * values.size(), std::accumulate(values.begin(), values.end(), 0.0), 1e-6);
}

Bytes read_whole(SafetensorsReader& file, const std::string& name) {
  const TensorInfo info = file.info(name);
  Bytes bytes(bytes_of(info.dtype, count_of(info.shape)));
  file.read(name, {bytes.data(), info.dtype, info.shape}).wait();
  return bytes;
}

class EachState : public Inspecting, public ::testing::WithParamInterface<StateKind> {};
INSTANTIATE_TEST_SUITE_P(Inspecting, EachState,
                         ::testing::Values(StateKind::exact, StateKind::compact));

TEST_P(EachState, StatisticsAndExportsAreThoseOfTheWritersValues) {
  options.state = GetParam();
  open();
  const std::map<std::string, DType> types = {{"big", DType::bf16},
                                              {"half", DType::f16},
                                              {"single", DType::f32},
                                              {"untouched", DType::bf16}};
  for (const auto& [name, dtype] : types) add(name, name == "big" ? 1'500'001 : 1003, dtype);
  for (int step = 0; step < 5; ++step) {
    give_gradient("half", DType::f16);
    give_gradient("single", DType::f32);
    train("big");
  }
  swapper->checkpoint({.extra = "schedule"}).wait();

  inspect::export_store(target(), other / "all.safetensors", {.state = true}, small);
  SafetensorsReader file(other / "all.safetensors");
  const Inspector inspector(target(), small);
  const std::vector<Statistics> all = inspector.statistics_of_all();
  ASSERT_EQ(all.size(), 15);
  for (const Statistics& one : all) {
    const bool is_weights = one.field == "weights";
    const std::vector<float> values = is_weights ? widened(weights[one.id], types.at(one.id))
                                                 : state_of(*swapper, one.id, one.field);
    expect_statistics_of(values, one);
    EXPECT_THAT(inspector.values(one.id, one.field, values.size() - 2, 2),
                ElementsAre(values.end()[-2], values.back()));
    EXPECT_TRUE(same(read_whole(file, is_weights ? one.id : one.id + "." + one.field),
                     is_weights ? weights[one.id] : narrowed(values, DType::f32)));
  }
  EXPECT_EQ(read_whole(file, "big.step"), (Bytes{5, 0, 0, 0, 0, 0, 0, 0}));
  EXPECT_EQ(read_whole(file, "swapline.extra").size(), 8);
}

TEST_F(Inspecting, ValuesThatAreNotFiniteAreCountedApart) {
  std::vector<float> floats(3'000'000, 1);
  floats[5] = -3;
  floats[2'000'001] = NAN;
  floats[2'000'002] = -INFINITY;
  floats.back() = INFINITY;
  const std::array<std::int64_t, 2> integers = {INT64_MIN, INT64_MAX};
  const std::array<float, 4> complex = {1, 2, 3, NAN};
  {
    Store store({.paths = {dir.path()}});
    store.put("floats", view_of(floats)).wait();
    store.put("integers", {integers.data(), DType::i64, {2}}).wait();
    store.put("complex", {complex.data(), DType::c64, {2}}).wait();
    store.put("packed", {complex.data(), DType::f4, {2}}).wait();
    store.put("empty", {complex.data(), DType::f32, {0}}).wait();
  }
  const Inspector inspector(target(), small);
  const Statistics found = inspector.statistics("floats", 4).front();
  EXPECT_EQ(std::tuple(found.nans, found.infinities, found.min, found.max),
            std::tuple(1, 2, -3, 1));
  EXPECT_EQ(found.first_non_finite, 2'000'001);
  EXPECT_THAT(found.histogram, ElementsAre(1, 0, 0, floats.size() - 4));
  EXPECT_THAT(inspector.values("integers", "values", 0, 2), ElementsAre(INT64_MIN, INT64_MAX));
  EXPECT_EQ(inspector.statistics("complex").front().first_non_finite, 1);
  EXPECT_THAT(inspector.statistics("packed").front().unread, HasSubstr("f4"));
  EXPECT_TRUE(std::isnan(inspector.statistics("empty", 4).front().mean));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"pass the end"},
                         [&] { inspector.values("integers", "values", 1, 2); }));
}

TEST_F(Inspecting, AFlatPartitionIsItsMembersEndToEnd) {
  open();
  std::vector<float> first = {1, 2, 3};
  std::vector<float> second = {4, NAN};
  const std::array<FlatMember, 2> members = {{{view_of(first)}, {view_of(second)}}};
  const SwapId flat = swapper->add_flat_partition(0, members);
  swapper->checkpoint().wait();
  const Inspector inspector(target());
  const Statistics found = inspector.statistics(flat).front();
  EXPECT_EQ(std::tuple(found.count, found.max, found.first_non_finite), std::tuple(5, 4, 4));
  EXPECT_THAT(inspector.values(flat, "weights", 2, 2), ElementsAre(3, 4));
}

TEST_F(Inspecting, ARunningWriterSaysWhatIsMissingOrOld) {
  options.durable = false;
  open();
  add("w", 2'000'000, DType::f32);
  train("w", 2, DType::f32);
  const std::vector<Statistics> fields = Inspector(target()).statistics("w");
  EXPECT_THAT(fields.at(0).unread, HasSubstr("writer's memory"));
  EXPECT_THAT(fields.at(1).outdated, HasSubstr("cache"));
  EXPECT_GT(fields.at(1).norm, 0);
  EXPECT_TRUE(fails_with(ErrorCode::unavailable, {"\"w\"", "writer's memory"},
                         [&] { inspect::export_store(target(), other / "out"); }));
  EXPECT_THAT(names_in(other.path()), IsEmpty());

  const OptimizerSwapper second(options, AdamW{});
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument,
                         {"several", second.directories()[0], swapper->directories()[0]},
                         [&] { Inspector{target()}; }));
}

TEST_F(Inspecting, AReaderKeepsItsMomentWhileTheWriterGoesOn) {
  open();
  add("w", 1'000'000);
  train("w", 2);
  swapper->checkpoint().wait();
  const std::vector<float> master = state_of(*swapper, "w", "master");
  const Inspector inspector(target());
  for (int step = 0; step < 7; ++step) {
    train("w");
    swapper->checkpoint().wait();
  }
  expect_statistics_of(master, inspector.statistics("w").at(1));

  const Bytes saved = weights["w"];
  train("w");
  EXPECT_EQ(inspect::export_store(target(), other.path()).step, 9);
  SafetensorsReader file(other.path());
  EXPECT_TRUE(same(read_whole(file, "w"), saved));
}

TEST_F(Inspecting, AUsersRuleIsNotReplayedAndNothingPretendsThatItWas) {
  open(RmsProp{});
  add("w", 2'000'000);
  train("w", 3);
  swapper->checkpoint().wait();
  swapper.reset();
  for (const Statistics& field : Inspector(target()).statistics("w")) {
    EXPECT_THAT(field.outdated, HasSubstr("\"rmsprop\""));
    EXPECT_GT(field.norm, 0);
  }
  EXPECT_THAT(StoreReader({dir.path()}).fields("w"), IsEmpty());
  EXPECT_EQ(inspect::compare(target(), target()).uncompared.size(), 3);
  EXPECT_TRUE(fails_with(ErrorCode::unavailable, {"rmsprop"},
                         [&] { inspect::export_store(target(), other / "out"); }));
  EXPECT_THAT(inspect::verify(target()).damage, IsEmpty());
}

TEST_F(Inspecting, ExportKeepsTiesScalesAndATensorThatSharesAParametersId) {
  options.loss_scaling = LossScaling{.initial = 2};
  open();
  Bytes& tied = add("embedding", 100);
  swapper->add("head", {tied.data(), DType::bf16, {100}});
  std::vector<float> scaled =
      widened(add("small", 50, DType::f8_e4m3, {.scale = 4}), DType::f8_e4m3);
  for (float& value : scaled) value *= 4;
  put(swapper->tensors(), "small", {1, 2, 3});
  swapper->checkpoint().wait();

  inspect::export_store(target(), other / "plain", {.shard_size = 100});
  SafetensorsReader plain(other / "plain");
  EXPECT_THAT(plain.names(), ElementsAre("embedding", "small", "small_scale"));
  EXPECT_TRUE(same(read_whole(plain, "head"), tied));
  EXPECT_THAT(widened(read_whole(plain, "small_scale"), DType::f32), ElementsAre(4));

  inspect::export_store(target(), other / "wide", {.state = true, .dtype = DType::f32});
  SafetensorsReader wide(other / "wide");
  EXPECT_EQ(widened(read_whole(wide, "small"), DType::f32), scaled);
  EXPECT_FALSE(wide.contains("small_scale"));
  EXPECT_EQ(read_whole(wide, "swapline.loss_scale"), (Bytes{0, 0, 0, 0, 0, 0, 0, 0x40}));
  EXPECT_EQ(read_whole(wide, "tensors/small"), (Bytes{1, 2, 3}));
}

TEST_F(Inspecting, JobsAreComparedAndExportedAsWholeParameters) {
  const Bytes whole = train_job({dir.path()}, 3, {2, 4});
  train_job({other / "lone"}, 1, {4});
  const inspect::Comparison equal = inspect::compare(target(), {{other / "lone"}}, {}, small);
  EXPECT_THAT(equal.differences, IsEmpty());
  EXPECT_EQ(equal.fields, 4);
  EXPECT_EQ(inspect::compare({{dir.path()}, "at 2"}, target()).differences.size(), 6);

  EXPECT_EQ(inspect::export_store(target(), other / "all").slices, 0);
  SafetensorsReader file(other / "all");
  EXPECT_TRUE(same(read_whole(file, "w"), whole));
  EXPECT_EQ(inspect::export_store({{dir / "rank-2"}}, other / "part").slices, 1);
  SafetensorsReader part(other / "part");
  EXPECT_TRUE(same(read_whole(part, "w"), Bytes(whole.begin() + 400'000, whole.end())));
}

TEST_F(Inspecting, ARunningJobShowsItsLatestStep) {
  run_as_ranks(2, [&](const Ranks& ranks) {
    OptimizerSwapper own({.paths = {dir.path()}, .memory = 4_MiB, .durable = true, .ranks = ranks},
                         AdamW{});
    std::vector<float> values(500'000, 1);
    own.add("w", view_of(values), {.slice = SliceOf{{2, 500'000}, ranks.rank * 500'000}});
    own.set_gradient("w", view_of(values));
    own.step();
    ranks.all_gather("");
    const Inspector inspector(target());
    EXPECT_EQ(inspector.summary()->manifest.step, 1);
    EXPECT_EQ(inspector.summary()->ranks, 2);
    EXPECT_EQ(inspector.statistics("w").at(1).count, 1'000'000);
    EXPECT_GT(inspect::verify(target()).bytes_checked, 1_MiB);
    ranks.all_gather("");
  });
}

TEST_F(Inspecting, ADifferenceIsLocatedAndMeasured) {
  const auto save = [](const fs::path& path, float last, float zero, const char* own) {
    Store store({.paths = {path}});
    std::vector<float> values(1'000'000, 1);
    values[0] = NAN;
    values[1] = zero;
    values.back() = last;
    store.put("both", view_of(values)).wait();
    put(store, own, {1});
    put(store, "grows", Bytes(std::strlen(own)));
  };
  save(dir.path(), 1, 0.0F, "a");
  save(other.path(), 1.5, -0.0F, "bb");
  const auto found = inspect::compare(target(), {{other.path()}}, {}, small).differences;
  ASSERT_EQ(found.size(), 4);
  EXPECT_EQ(found[0].mismatch, "only in the first");
  EXPECT_EQ(found[1].mismatch, "shape: [1] in the first, [2] in the second");
  EXPECT_EQ(found[2].id, "bb");
  EXPECT_EQ(std::tuple(found[3].differing, found[3].first, found[3].largest),
            std::tuple(2, 1, 0.5));
  EXPECT_NEAR(found[3].relative, 0.5 / 1000, 1e-8);

  const auto within = [&](double tolerance) {
    const auto wanted = [](const SwapInfo& info) { return info.id == "both"; };
    return inspect::compare(target(), {{other.path()}}, {wanted, {}, tolerance}).differences;
  };
  EXPECT_EQ(within(0.4).at(0).first, 999'999);
  EXPECT_THAT(within(0.5), IsEmpty());
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"no ID", "\"valeus\""},
                         [&] { inspect::compare(target(), target(), {.fields = {"valeus"}}); }));
}

}  // namespace
}  // namespace swapline::testing
