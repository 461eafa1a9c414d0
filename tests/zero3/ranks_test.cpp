

#include "swapline/safetensors.hpp"
#include "tests/support/gpu.hpp"
#include "tests/zero3/awkward_model.hpp"
#include "tests/zero3/thread_rank.hpp"

namespace swapline::testing {
namespace {

using zero3::Driver;
using zero3::DriverOptions;
using zero3::Placement;
using Body = std::function<void(AwkwardModel&, Driver&)>;

DriverOptions small_options(const fs::path& path, const IoOptions& io = {}) {
  return {.swapper =
              {.paths = {path}, .memory = 4_MiB, .durable = true, .io = io, .tile_elements = 8192},
          .bucket_bytes = 40_KiB};
}

void on_ranks(unsigned count, const DriverOptions& options, const Body& body,
              const std::shared_ptr<aio::DeviceRuntime>& gpu = {}, bool sends_from_gpu = false) {
  const auto run = [&](const std::shared_ptr<ThreadRank>& rank) {
    AwkwardModel model(rank->rank(), count, gpu.get());
    DriverOptions own = options;
    own.ranks = rank;
    Driver driver(own, AwkwardModel::rules(), model.layers);
    body(model, driver);
  };
  ThreadRank::run(count, run, sends_from_gpu ? gpu : nullptr);
}

Body train_and_save(int last, const std::string& name = "") {
  return [=](AwkwardModel& model, Driver& driver) {
    model.train(driver, last);
    EXPECT_GT(model.checked, 0);
    driver.checkpoint({.name = name}).wait();
  };
}

class DriverRanks : public ::testing::Test {
 protected:
  TempDir dir;
  DriverOptions options = small_options(dir / "job");
};

TEST_F(DriverRanks, AnyNumberOfRanksAndAnyPlacementGiveTheBitsOfRam) {
  options.swapper.durable = false;
  for (const unsigned count : {1, 2, 3, 5}) {
    for (const Placement weights : {Placement::host, Placement::nvme}) {
      options.weights = weights;
      options.state = count % 2 == 0 ? Placement::host : Placement::nvme;
      on_ranks(count, options, [](AwkwardModel& model, Driver& driver) {
        model.train(driver, 5);
        EXPECT_NE(model.expected("f8").scale, 0.04F);
        EXPECT_EQ(driver.swapper().info("unused f8").steps, 0);
      });
    }
  }
}

TEST_F(DriverRanks, UpdatingDuringBackwardChangesNoBit) {
  options.swapper.durable = false;
  for (const unsigned count : {1, 3}) {
    options.weights = count == 1 ? Placement::nvme : Placement::host;
    on_ranks(count, options,
             [](AwkwardModel& model, Driver& driver) { model.train(driver, 5, {}); });
  }
}

TEST_F(DriverRanks, AJobContinuesOnAnyOtherNumberOfRanksAndLeavesNoStoreBehind) {
  int step = 0;
  for (const unsigned count : {1, 2, 3, 1, 4, 2}) {
    options.weights = step % 4 == 0 ? Placement::nvme : Placement::host;
    on_ranks(count, options, train_and_save(++step));
    on_ranks(count, options, train_and_save(++step));
    on_ranks(count, options, [&](AwkwardModel&, Driver& driver) {
      EXPECT_EQ(driver.resumed()->checkpoint.step, step);
      driver.checkpoint().wait();
      driver.checkpoint().wait();
    });
    EXPECT_FALSE(fs::exists(dir / "job" / ("rank-" + std::to_string(count))));
  }
}

TEST_F(DriverRanks, ResumingOnOtherRanksWithoutSavingLosesNothing) {
  on_ranks(2, options, train_and_save(2, "two"));
  for (const unsigned count : {3, 1, 3, 2}) {
    on_ranks(count, options, [](AwkwardModel& model, Driver& driver) {
      EXPECT_EQ(driver.resumed()->saved_ranks, 2);
      model.train(driver, 3);
    });
  }
  for (const int step : {3, 4, 5}) on_ranks(1, options, train_and_save(step));
  EXPECT_EQ(StoreReader({dir / "job"}, {.checkpoint = "two"}).summary().ranks, 2);
}

TEST_F(DriverRanks, ACheckpointThatOneRankDidNotFinishIsDropped) {
  on_ranks(2, options, train_and_save(2));
  on_ranks(3, options, train_and_save(3));
  fs::remove(newest_manifest(dir / "job/rank-2"));
  EXPECT_EQ(StoreReader({dir / "job"}).summary().manifest.step, 2);
  on_ranks(3, options, [](AwkwardModel& model, Driver& driver) {
    EXPECT_EQ(driver.resumed()->checkpoint.step, 2);
    model.train(driver, 4);
  });
}

TEST_F(DriverRanks, AMissingRankIsNeverAFreshStart) {
  on_ranks(3, options, train_and_save(1));
  for (const std::string rank : {"0", "2"}) {
    fs::rename(dir / "job" / ("rank-" + rank), dir / "away");
    for (const unsigned count : {1, 2, 3, 4}) {
      EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"rank " + rank},
                             [&] { on_ranks(count, options, train_and_save(2)); }));
    }
    fs::remove_all(dir / "job" / ("rank-" + rank));
    fs::rename(dir / "away", dir / "job" / ("rank-" + rank));
  }
  on_ranks(3, options, [](AwkwardModel& model, Driver& driver) {
    EXPECT_TRUE(driver.resumed());
    model.train(driver, 2);
  });
}

TEST_F(DriverRanks, ExportedWeightsStartAJobOnOtherRanks) {
  on_ranks(3, options, [&](AwkwardModel& model, Driver& driver) {
    model.train(driver, 3);
    driver.export_weights(dir / "out", 50_KiB);
  });
  EXPECT_GT(names_in(dir / "out").size(), 3);
  EXPECT_TRUE(SafetensorsReader(dir / "out").contains("head"));
  options = small_options(dir / "second");
  options.initial_weights = dir / "out";
  options.weights = Placement::nvme;
  on_ranks(2, options, [](AwkwardModel& model, Driver& driver) {
    driver.swapper().set_steps_done(3);
    model.train(driver, 3);
    EXPECT_GT(model.checked, 0);
  });
}

TEST_F(DriverRanks, FailuresOfOneRankReachAllOfThem) {
  write_file(dir / "file", {1});
  on_ranks(2, options, [&](AwkwardModel&, Driver& driver) {
    EXPECT_THROW(driver.export_weights(dir / "file/out"), Error);
  });
  ThreadRank::run(2, [&](const std::shared_ptr<ThreadRank>& rank) {
    AwkwardModel model(rank->rank(), 2);
    model.layers[3].parameters[0].shape[0] += rank->rank();
    EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"rank 1"}, [&] {
      Driver({.swapper = options.swapper, .ranks = rank}, AwkwardModel::rules(), model.layers);
    }));
  });
}

TEST_F(DriverRanks, WeightsThatDoNotFitAreRefusedByName) {
  on_ranks(1, options, [&](AwkwardModel&, Driver& driver) { driver.export_weights(dir / "out"); });
  options.initial_weights = dir / "out";
  AwkwardModel model(0, 1);
  model.layers[3].parameters[0].shape = {70'000};
  EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"wide", "70001"},
                         [&] { Driver(options, AwkwardModel::rules(), model.layers); }));
  model.layers[3].parameters[0].name = "other";
  EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"other"},
                         [&] { Driver(options, AwkwardModel::rules(), model.layers); }));
}

TEST_F(DriverRanks, StateOnTheHostIsNeverReadFromDisk) {
  options.state = Placement::host;
  options.swapper.tile_elements = 0;
  for (const StateKind kind : {StateKind::exact, StateKind::compact}) {
    options.swapper.state = kind;
    const auto ones = [](auto, std::span<const TensorView> gradients) {
      std::memset(gradients[0].data, 1, gradients[0].bytes());
    };
    std::vector<zero3::Layer> layers;
    for (const char* name : {"a", "b", "c"})
      layers.push_back({{{name, {3'000'001}}}, [](auto) {}, ones});
    Driver driver(options, {AdamW{}}, layers);
    for (int step = 0; step < 3; ++step) {
      driver.backward();
      driver.step();
    }
    EXPECT_EQ(driver.swapper().stats().cache_misses, 0);
    EXPECT_GT(driver.swapper().stats().cache_hits, 0);
  }
}

TEST_F(DriverRanks, TheLossScaleFallsOnAllRanksWhenOneOverflows) {
  options.swapper.loss_scaling = LossScaling{.initial = 8};
  options.dtype = DType::f16;
  ThreadRank::run(3, [&](const std::shared_ptr<ThreadRank>& rank) {
    float last = rank->rank() == 1 ? INFINITY : 0;
    const auto backward = [&](auto, std::span<const TensorView> gradients) {
      std::vector<float> values(100, 8);
      values.back() = last;
      convert(view_of(values), gradients[0]);
    };
    DriverOptions own = options;
    own.ranks = rank;
    Driver driver(own, {AdamW{}}, {{{{"w", {100}}}, [](auto) {}, backward}});
    driver.backward();
    EXPECT_FALSE(driver.step().applied);
    EXPECT_EQ(driver.swapper().loss_scale(), 4);
    last = 8;
    driver.backward();
    EXPECT_EQ(driver.step().grad_norm, 60);
  });
}

class DriverOnGpu : public EachGpu {};
INSTANTIATE_TEST_SUITE_P(Gpus, DriverOnGpu, all_gpus(), name_of_param);

TEST_P(DriverOnGpu, EveryPairOfPlacementsStepsSavesAndLoads) {
  DriverOptions options = small_options(dir.path(), io());
  options.swapper.memory = 16_MiB;
  options.device = Place::cuda(0, gpu->new_stream(0));
  int step = 0;
  for (const Placement state : {Placement::host, Placement::nvme}) {
    for (const Placement weights : {Placement::device, Placement::host, Placement::nvme}) {
      std::tie(options.state, options.weights) = std::pair(state, weights);
      on_ranks(1, options, train_and_save(++step), gpu->runtime());
      on_ranks(2, options, train_and_save(++step), gpu->runtime(), state == Placement::host);
    }
  }
}

TEST_P(DriverOnGpu, NcclServesOneRank) {
  if (GetParam() != "cuda") GTEST_SKIP() << "NCCL needs a real GPU";
  const auto ranks = zero3::nccl_ranks(zero3::single_rank(), 0);
  const Bytes values = narrowed(random_floats(64, 1), DType::bf16);
  const Array parts = upload(values.data(), DType::bf16, 64);
  ranks->all_gather(parts.view);
  ranks->reduce_scatter(parts.view);
  EXPECT_EQ(download(parts), values);
}

}  // namespace
}  // namespace swapline::testing
