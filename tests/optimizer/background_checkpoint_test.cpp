#include <future>

#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

/// Holds up syncs until `gate`, if there is one, is ready.
class GatedBackend final : public aio::Backend {
 public:
  GatedBackend(std::unique_ptr<aio::Backend> real, const std::shared_future<void>& gate)
      : real_(std::move(real)), gate_(gate) {}

  void submit(std::span<aio::Request* const> requests) override { real_->submit(requests); }
  void reap(std::vector<aio::Request*>& finished) override { real_->reap(finished); }
  int sync(const aio::File& file) override {
    if (gate_.valid()) gate_.wait();
    return real_->sync(file);
  }

 private:
  std::unique_ptr<aio::Backend> real_;
  const std::shared_future<void>& gate_;
};

using BackgroundCheckpoint = SwapperTest;

TEST_F(BackgroundCheckpoint, OutlivesTheOneBeforeEvenIfAReaderPinsAStepThatOvertookIt) {
  std::shared_future<void> gate;
  const auto wrap = [&](std::unique_ptr<aio::Backend> real, const aio::BackendSetup&) {
    return std::make_unique<GatedBackend>(std::move(real), gate);
  };
  options.io.seams = std::make_shared<aio::Seams>(aio::Seams{wrap});
  swapper.emplace(options, AdamW{});
  add("w", 1'000'000);
  train("w");
  swapper->checkpoint().wait();
  train("w");

  std::promise<void> opening;
  gate = opening.get_future();
  const Transfer saving = swapper->checkpoint();
  train("w");
  const StoreReader reader(options.paths);
  train("w");
  opening.set_value();
  saving.wait();
  EXPECT_THAT(swapper->checkpoints(),
              ::testing::ElementsAre(::testing::Field(&CheckpointInfo::step, 2)));
  swapper.reset();
}

}  // namespace
}  // namespace swapline::testing
