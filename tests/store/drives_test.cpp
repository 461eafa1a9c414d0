#include <sys/eventfd.h>

#include <map>
#include <thread>

#include "aio/seams.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

class DrivesTest : public ::testing::Test {
 protected:
  Store open(std::initializer_list<const char*> names, const IoOptions& io = {}) {
    std::vector<fs::path> paths;
    for (const char* name : names) paths.push_back(dir / name);
    return Store({.paths = paths, .memory = 16_MiB, .io = io});
  }

  std::vector<DriveSummary> drives(const char* first = "a") {
    return StoreReader({dir / first}).summary().drives;
  }

  TempDir dir;
  Bytes data = random_bytes(40_MiB, 1);
};

TEST_F(DrivesTest, CanBeListedInAnotherOrderAndMoved) {
  open({"a", "b", "c"}).put("t", view_of(data));
  for (const DriveSummary& drive : drives()) EXPECT_GT(drive.used_bytes, 0);
  fs::rename(dir / "a", dir / "moved");
  Store store = open({"c", "moved/", "./b"});
  EXPECT_TRUE(same(get(store, "t"), data));
}

TEST_F(DrivesTest, AnyOtherSetIsRefusedAndHarmsNothing) {
  open({"a", "b"}).put("t", view_of(data));
  open({"x", "y"});
  fs::copy(dir / "b", dir / "twin");
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"drive 2", dir / "b"}, [&] { open({"a"}); }));
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"drive 2"}, [&] { open({"a", "unmounted"}); }));
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"drive 1"}, [&] { open({"unmounted", "b"}); }));
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"drive 1"}, [&] { open({"y"}); }));
  EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"another store"}, [&] { open({"a", "y"}); }));
  EXPECT_TRUE(fails_with(ErrorCode::layout_mismatch, {"the same drive"},
                         [&] { open({"a", "b", "twin"}); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::layout_mismatch, {"extra"}, [&] { open({"a", "b", "extra"}); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::invalid_argument, {"twice"}, [&] { open({"a", "b", "b/../a/"}); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"paths"}, [&] { open({}); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"~"}, [&] { Store({.paths = {"~/run"}}); }));
  Store store = open({"b", "a"});
  EXPECT_TRUE(same(get(store, "t"), data));
}

/// Gives each directory a rate of its own: "a" 200 MB/s, and any other a quarter of that.
class PacedBackend final : public aio::Backend {
 public:
  PacedBackend(std::unique_ptr<aio::Backend> real, int doorbell)
      : real_(std::move(real)), ticker_([doorbell](const std::stop_token& stop) {
          for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(1)))
            eventfd_write(doorbell, 1);
        }) {}

  aio::Route route_for(const aio::File& /*file*/) const override { return aio::Route::queue; }
  void submit(std::span<aio::Request* const> requests) override { real_->submit(requests); }

  void reap(std::vector<aio::Request*>& finished) override {
    std::vector<aio::Request*> ended;
    real_->reap(ended);
    const auto now = Clock::now();
    for (aio::Request* request : ended) {
      const std::string drive = request->file->path().parent_path().filename();
      free_at_[drive] = std::max(free_at_[drive], now) +
                        std::chrono::nanoseconds(request->size * (drive == "a" ? 5 : 20));
      held_.emplace(free_at_[drive], request);
    }
    for (; !held_.empty() && held_.begin()->first <= now; held_.erase(held_.begin()))
      finished.push_back(held_.begin()->second);
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::unique_ptr<aio::Backend> real_;
  std::map<std::string, Clock::time_point> free_at_;
  std::multimap<Clock::time_point, aio::Request*> held_;
  std::jthread ticker_;
};

IoOptions paced() {
  return {.seams = std::make_shared<aio::Seams>(
              aio::Seams{[](std::unique_ptr<aio::Backend> real, const aio::BackendSetup& setup) {
                return std::make_unique<PacedBackend>(std::move(real), setup.doorbell);
              }})};
}

double share_of_first(const std::vector<DriveSummary>& drives) {
  return static_cast<double>(drives[0].used_bytes) /
         static_cast<double>(drives[0].used_bytes + drives[1].used_bytes);
}

TEST_F(DrivesTest, ASlowerDriveGetsLessOfATensor) {
  Bytes large(150_MiB);
  open({"a", "b"}, paced()).put("t", view_of(large));
  EXPECT_GE(share_of_first(drives()), 0.6);  // It is 0.8 on an idle machine.
}

TEST_F(DrivesTest, TensorsThatArePutOneAtATimeReachEveryDrive) {
  for (const auto names : {std::array{"a", "b"}, std::array{"b", "a"}}) {
    {
      Store store = open({names[0], names[1]}, paced());
      for (int index = 0; index < 100; ++index) put(store, std::to_string(index), Bytes(1_MiB));
    }
    const double first_share = share_of_first(drives(names[0]));
    const double fast_share = *names[0] == 'a' ? first_share : 1 - first_share;
    EXPECT_THAT(fast_share, ::testing::AllOf(::testing::Gt(0.55), ::testing::Lt(0.9)));
    for (const char* name : names) fs::remove_all(dir / name);
  }
}

TEST_F(DrivesTest, ATensorThatFitsOneRequestIsSpreadAllTheSame) {
  data.resize(4_MiB);
  Store({.paths = {dir / "a", dir / "b"}, .io = paced()}).put("t", view_of(data));
  for (const DriveSummary& drive : drives()) EXPECT_GT(drive.used_bytes, 0);
}

TEST_F(DrivesTest, ASlowerDriveGetsLessOfAnOptimizersState) {
  std::vector<float> weights(4'000'000);
  OptimizerSwapper swapper(
      {.paths = {dir / "a", dir / "b"}, .memory = 8_MiB, .durable = true, .io = paced()}, AdamW{});
  swapper.add("w", view_of(weights));
  std::vector<float> gradient = random_floats(weights.size(), 1);
  // The shares converge over steps, and more slowly on a busy machine.
  for (int step = 0; step < 100 && (step == 0 || share_of_first(drives()) < 0.7); ++step) {
    swapper.set_gradient("w", view_of(gradient));
    swapper.step();
  }
  EXPECT_GE(share_of_first(drives()), 0.7);
}

}  // namespace
}  // namespace swapline::testing
