#include <cmath>

#include "tests/optimizer/custom_rules.hpp"
#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

using ::testing::ElementsAre;
using Usage = SwapperTest;

::testing::AssertionResult refused(std::initializer_list<std::string> words,
                                   const std::function<void()>& call) {
  return fails_with(ErrorCode::invalid_argument, words, call);
}

TEST_F(Usage, UnnamedParametersAndFlatPartitionsGetIdsThatAreNoAddresses) {
  const auto register_all = [&](std::vector<float>& memory) {
    open().add_group(AdamW{});
    const auto part = [&](std::size_t first, std::size_t count) {
      return view_of(std::span(memory).subspan(first, count));
    };
    swapper->add("named", part(0, 5));
    EXPECT_EQ(swapper->add(part(5, 5)).text(), "group0/param1");
    const std::vector<FlatMember> members = {
        {part(10, 30)}, {part(40, 0)}, {part(40, 60), "slice", Shape{10, 12}, 60}};
    EXPECT_EQ(swapper->add_flat_partition(1, members, 3).text(), "group1/flat0/rank3");
    return swapper->resume();
  };
  std::vector<float> first_run = random_floats(100, 1);
  EXPECT_FALSE(register_all(first_run));
  train("group1/flat0/rank3", 2, DType::f32);
  swapper->checkpoint().wait();

  const SwapInfo flat = StoreReader({dir.path()}).info("group1/flat0/rank3");
  EXPECT_EQ(flat.kind, SwapKind::flat_partition);
  EXPECT_EQ(flat.count, 90);
  ASSERT_EQ(flat.members.size(), 3);
  EXPECT_EQ(flat.members[0].id, "group1/flat0/rank3/member0");
  EXPECT_EQ(std::tie(flat.members[2].offset, flat.members[2].first, flat.members[2].steps),
            std::tuple(30, 60, 2));

  std::vector<float> second_run(100);
  EXPECT_TRUE(register_all(second_run));
  EXPECT_EQ(second_run, first_run);
}

TEST_F(Usage, TiedParametersUpdateOnce) {
  open(Sgd{.lr = 1});
  std::vector<float> shared(10, 5);
  std::vector<float> ones(10, 1);
  std::vector<float> other(10, 1);
  swapper->add("embedding", view_of(shared));
  swapper->add("head", view_of(shared));
  swapper->set_gradient("embedding", view_of(ones));
  swapper->set_gradient("head", view_of(ones));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"accumulate_gradient"},
                         [&] { swapper->set_gradient("head", view_of(other)); }));
  swapper->step();
  EXPECT_EQ(shared[0], 4);
  for (const char* id : {"embedding", "head"}) swapper->accumulate_gradient(id, view_of(ones));
  swapper->step();
  EXPECT_EQ(shared[0], 2);
  EXPECT_THAT(swapper->info("head").aliases, ElementsAre("head"));
  EXPECT_TRUE(refused({"part", "overlaps", "embedding"},
                      [&] { swapper->add("part", view_of(std::span(shared).last(3))); }));
}

TEST_F(Usage, BadRegistrationsAreRefusedByName) {
  open();
  Bytes& taken = add("w", 10);
  std::vector<float> spare(4);
  EXPECT_TRUE(
      fails_with(ErrorCode::duplicate_id, {"\"w\""}, [&] { swapper->add("w", view_of(spare)); }));
  EXPECT_TRUE(fails_with(ErrorCode::duplicate_id, {"twin"}, [&] {
    swapper->add_flat_partition(
        0, std::vector<FlatMember>{{view_of(spare), "twin"}, {{nullptr, DType::f32, {1}}, "twin"}});
  }));
  EXPECT_TRUE(refused({"overlaps"}, [&] {
    swapper->add_flat_partition(0, std::vector<FlatMember>{{view_of(taken)}});
  }));
  EXPECT_TRUE(refused({"group 7"}, [&] { swapper->add("x", view_of(spare), {.group = 7}); }));
  EXPECT_TRUE(
      refused({"meta", "no memory"}, [&] { swapper->add("meta", {nullptr, DType::f32, {4}}); }));
  EXPECT_TRUE(refused({"gradient_type", "i8"},
                      [&] { swapper->add("x", view_of(spare), {.gradient_type = DType::i8}); }));
  EXPECT_TRUE(refused({"scale"}, [&] { swapper->add("x", view_of(spare), {.scale = 2}); }));
  EXPECT_EQ(swapper->add(view_of(spare)).text(), "group0/param1");
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"twin"}, [&] { swapper->info("twin"); }));
}

TEST_F(Usage, BadGradientsAndHyperparametersAreRefusedBeforeAnythingChanges) {
  open();
  const Bytes before = add("w", 12);
  Bytes whole(96);
  swapper->add("integers", {whole.data(), DType::i64, {12}});
  const auto gradient = [&](DType dtype, const Shape& shape, Place place = {}) {
    return TensorView{whole.data(), dtype, shape, place};
  };
  EXPECT_TRUE(refused({"\"w\"", "bf16[11]", "bf16[12]"},
                      [&] { swapper->set_gradient("w", gradient(DType::bf16, {11})); }));
  EXPECT_TRUE(refused({"\"w\"", "bf16[3, 4]"},
                      [&] { swapper->set_gradient("w", gradient(DType::bf16, {3, 4})); }));
  EXPECT_TRUE(refused({"\"w\"", "f32", "gradient_type"},
                      [&] { swapper->set_gradient("w", gradient(DType::f32, {12})); }));
  EXPECT_TRUE(refused({"\"w\"", "f16"},
                      [&] { swapper->accumulate_gradient("w", gradient(DType::f16, {12})); }));
  EXPECT_TRUE(refused({"\"w\"", "cuda:0", "host"}, [&] {
    swapper->set_gradient("w", gradient(DType::bf16, {12}, Place::cuda()));
  }));
  EXPECT_TRUE(refused({"\"w\"", "pass the end"},
                      [&] { swapper->accumulate_gradient("w", gradient(DType::bf16, {5}), 8); }));
  EXPECT_TRUE(refused({"integers", "i64"},
                      [&] { swapper->set_gradient("integers", gradient(DType::bf16, {12})); }));
  EXPECT_TRUE(refused({"\"w\"", "caller's memory"},
                      [&] { swapper->write_weights("w", gradient(DType::bf16, {12})); }));
  EXPECT_TRUE(refused({"velocity", "exp_avg"}, [&] { state_of(*swapper, "w", "velocity"); }));
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"\"v\""},
                         [&] { swapper->set_gradient("v", gradient(DType::bf16, {12})); }));

  give_gradient("w");
  for (const auto& [name, rule] :
       std::vector<std::pair<std::string, Rule>>{{"lr", AdamW{.lr = NAN}},
                                                 {"beta2", AdamW{.beta2 = 1}},
                                                 {"eps", AdamW{.eps = -1}},
                                                 {"too large", AdamW{.lr = 1e38}},
                                                 {"amsgrad", AdamW{.amsgrad = true}},
                                                 {"lion", Lion{}}}) {
    swapper->rule_of(0) = rule;
    EXPECT_TRUE(refused({"group 0", name}, [&] { swapper->step(); }));
  }
  EXPECT_TRUE(refused({"lion"}, [&] { swapper->rule<AdamW>(); }));
  swapper->rule_of(0) = AdamW{.lr = 1};
  EXPECT_TRUE(refused({"max_grad_norm"}, [&] { swapper->step({.max_grad_norm = NAN}); }));
  EXPECT_TRUE(refused({"loss_scale"}, [&] { swapper->step({.loss_scale = 0}); }));
  EXPECT_EQ(weights["w"], before);
  EXPECT_TRUE(swapper->step().applied);
  EXPECT_NE(weights["w"], before);

  open(RmsProp{NAN});
  add("w", 12);
  give_gradient("w");
  EXPECT_TRUE(refused({"rmsprop", "NaN"}, [&] { swapper->step(); }));
}

TEST_F(Usage, AnOverflowChangesNothingAndMovesTheLossScale) {
  options.loss_scaling = LossScaling{.initial = 1024, .growth_interval = 2};
  std::vector<float> weight = {0};
  const auto reopen = [&] {
    open(Sgd{.lr = 1}).add("w", view_of(weight));
    swapper->resume();
  };
  const auto step_with = [&](float unscaled) {
    std::vector<float> gradient = {unscaled * static_cast<float>(swapper->loss_scale())};
    swapper->set_gradient("w", view_of(gradient));
    return swapper->step();
  };
  reopen();
  const StepResult overflow = step_with(INFINITY);
  EXPECT_FALSE(overflow.applied);
  EXPECT_EQ(overflow.non_finite_id, "w");
  EXPECT_EQ(swapper->steps_done(), 0);
  EXPECT_EQ(swapper->loss_scale(), 512);
  EXPECT_EQ(step_with(3).grad_norm, 3);
  swapper->checkpoint().wait();
  reopen();
  EXPECT_EQ(swapper->loss_scale(), 512);
  step_with(2);
  EXPECT_EQ(swapper->loss_scale(), 1024);
  EXPECT_EQ(weight[0], -5);
}

TEST_F(Usage, ClippingAndTheOverflowCheckCoverAllRanks) {
  std::vector<float> weight = {0};
  std::vector<float> gradient = {3};
  open(Sgd{.lr = 1}).add("w", view_of(weight));
  swapper->set_gradient("w", view_of(gradient));
  EXPECT_FALSE(swapper->step({.sum_over_ranks = [](double own) { return own + NAN; }}).applied);
  swapper->set_gradient("w", view_of(gradient));
  EXPECT_EQ(
      swapper->step({.max_grad_norm = 1, .sum_over_ranks = [](double own) { return own + 16; }})
          .grad_norm,
      5);
  EXPECT_FLOAT_EQ(weight[0], -3 / (5 + 1e-6F));

  gradient[0] = 1e30F;  // Its square overflows fp32, but it is finite.
  swapper->set_gradient("w", view_of(gradient));
  EXPECT_TRUE(swapper->step({.max_grad_norm = 1, .check_gradients = false}).applied);
  EXPECT_FLOAT_EQ(weight[0], -1.6F);
  swapper->set_gradient("w", view_of(gradient));
  EXPECT_TRUE(std::isnan(swapper->step({.check_gradients = false}).grad_norm));
  EXPECT_EQ(weight[0], -1e30F);
}

TEST_F(Usage, Fp8WeightsAreRescaledRatherThanSaturatedOrFlushed) {
  Bytes weight(2);
  std::vector<float> gradient = {-1e-6F, 5e-7F};
  open(Sgd{.lr = 1}).add("w", {weight.data(), DType::f8_e4m3, {2}}, {.gradient_type = DType::f32});
  for (float total = 0; total < 1e6; gradient[0] *= 30) {
    swapper->set_gradient("w", view_of(gradient));
    swapper->step();
    total -= gradient[0];
    EXPECT_NEAR(widened(weight, DType::f8_e4m3)[0] * swapper->info("w").scale / total, 1, 1.0 / 16);
  }

  std::ranges::copy(narrowed({2, 4}, DType::f8_e4m3), weight.begin());
  swapper->set_scale("w", 0.25);
  gradient = {0, 0};
  swapper->set_gradient("w", view_of(gradient));
  swapper->step();
  EXPECT_THAT(state_of(*swapper, "w", "master"), ElementsAre(0.5, 1));
}

TEST_F(Usage, MomentumCanFallToZeroButNotStartThere) {
  std::vector<float> weight = {0};
  std::vector<float> gradient = {1};
  const auto step_with = [&](double momentum) {
    swapper->rule<Sgd>().momentum = momentum;
    swapper->set_gradient("w", view_of(gradient));
    swapper->step();
  };
  open(Sgd{.lr = 1, .momentum = 0.5}).add("w", view_of(weight));
  for (const double momentum : {0.5, 0.0, 0.5}) step_with(momentum);
  EXPECT_EQ(weight[0], -3.5);
  open(Sgd{}).add("w", view_of(weight));
  EXPECT_TRUE(refused({"momentum above 0"}, [&] { step_with(0.5); }));
}

TEST_F(Usage, StateMovesOutOfOneSwapperAndIntoAnother) {
  open();
  add("w", 300'001);
  train("w", 4);
  Bytes trained = weights["w"];
  std::map<std::string, std::vector<float>> state;
  for (const std::string& field : swapper->info("w").fields)
    state[field] = state_of(*swapper, "w", field);
  train("w", 2);
  const Bytes expected = weights["w"];

  options.durable = false;
  open();
  std::ranges::copy(trained, add("w", 300'001).begin());
  std::vector<StateItem> items;
  for (auto& [field, values] : state) items.push_back({"w", field, values});
  swapper->write_state(items);
  swapper->set_steps("w", 4);
  swapper->set_steps_done(4);
  train("w", 2);
  EXPECT_TRUE(same(weights["w"], expected));
}

TEST_F(Usage, WholeTensorsShareTheBudgetAndTheCheckpoints) {
  options.memory = 32_MiB;
  open();
  add("w", 2'000'000);
  put(swapper->tensors(), "muon.momentum", Bytes(4_MiB, 1));
  for (int step = 0; step < 3; ++step) {
    train("w");
    SwappedTensor momentum = swapper->tensors().swap_in("muon.momentum");
    static_cast<std::uint8_t*>(momentum.view.data)[7] += 1;
    swapper->tensors().swap_out(std::move(momentum));
    if (step == 1) swapper->checkpoint().detach();
  }
  open();
  add("w", 2'000'000);
  EXPECT_EQ(swapper->resume().value().checkpoint.step, 2);
  EXPECT_EQ(get(swapper->tensors(), "muon.momentum")[7], 3);
}

TEST_F(Usage, AReaderSeesARunningScratchStoreAndIsToldOfTheCache) {
  options.durable = false;
  open();
  add("w", 1'000'000);
  train("w", 3);
  const StoreReader reader(swapper->directories());
  train("w", 3);
  const StoreSummary summary = reader.summary();
  EXPECT_EQ(summary.manifest.step, 3);
  EXPECT_TRUE(summary.has_writer && !summary.is_checkpoint);
  EXPECT_GT(summary.stale_tiles, 0);
  EXPECT_LT(summary.stale_tiles, summary.tiles);
  EXPECT_THAT(summary.rules, ElementsAre("adamw"));
  EXPECT_EQ(StoreReader(swapper->directories()).summary().manifest.step, 6);
}

}  // namespace
}  // namespace swapline::testing
