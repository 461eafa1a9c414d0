// Stores go below the working directory, so run this from the drive to be measured.

#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <random>

#include "swapline/optimizer.hpp"
#include "swapper/rules/vector_target.hpp"
#include "swapper/store/scratch.hpp"

namespace swapline {
namespace {

/// bf16 weights and gradients, cut into equal parameters.
class Model {
 public:
  Model(std::size_t tensors, std::size_t elements, std::uint64_t memory, bool durable = false)
      : weights_(random_bf16(tensors * elements)),
        gradients_(random_bf16(tensors * elements)),
        elements_(elements),
        swapper_({.paths = {directory_.path()}, .memory = memory, .durable = durable}, AdamW{}) {
    while (ids_.size() < tensors) {
      ids_.push_back(swapper_.add(fmt::format("blocks.{}.weight", ids_.size()),
                                  {&weights_[ids_.size() * elements], DType::bf16, {elements}}));
    }
    for (int warmup = 0; warmup < 4; ++warmup) step();
  }

  void step() {
    ConstTensorView gradient{nullptr, DType::bf16, {elements_}};
    for (std::size_t index = 0; index < ids_.size(); ++index) {
      gradient.data = &gradients_[index * elements_];
      swapper_.set_gradient(ids_[index], gradient);
    }
    swapper_.step();
  }

  void time_steps(benchmark::State& state) {
    while (state.KeepRunning()) step();
    state.SetItemsProcessed(state.iterations() * std::ssize(weights_));
  }

  OptimizerSwapper& swapper() { return swapper_; }

 private:
  static std::vector<std::uint16_t> random_bf16(std::size_t count) {
    std::minstd_rand random(count);
    std::vector<std::uint16_t> values(count);
    for (std::uint16_t& value : values) value = 0x3C00U | (random() & 0x81FFU);
    return values;
  }

  store::ScratchDirectory directory_{std::filesystem::current_path()};
  std::vector<std::uint16_t> weights_;
  std::vector<std::uint16_t> gradients_;
  std::size_t elements_;
  std::vector<SwapId> ids_;
  OptimizerSwapper swapper_;
};

void cached_step_on_each_vector_unit(benchmark::State& state) {
  const std::vector<rules::VectorTarget> targets = rules::supported_targets();
  if (state.range() >= std::ssize(targets)) return state.SkipWithError("this CPU lacks it");
  rules::choose_target(targets[state.range()]);
  state.SetLabel(std::string(rules::name_of(targets[state.range()])));
  Model(1, 30'000'000, 512_MiB).time_steps(state);
  rules::choose_target(targets.back());
}
BENCHMARK(cached_step_on_each_vector_unit)
    ->DenseRange(0, 2)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

void step_of_ten_million(benchmark::State& state) {
  Model(state.range(0), 10'000'000 / state.range(0), state.range(1) * 1_MiB).time_steps(state);
}
BENCHMARK(step_of_ten_million)
    ->ArgsProduct({{1, 10'000}, {16, 256}})
    ->ArgNames({"tensors", "MiB"})
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

void checkpoint_of_a_hundred_million_until_training_goes_on(benchmark::State& state) {
  Model model(100, 1'000'000, 64_MiB, true);
  Transfer durable;
  while (state.KeepRunning()) {
    state.PauseTiming();
    model.step();
    durable.wait();
    state.ResumeTiming();
    durable = model.swapper().checkpoint();
  }
}
BENCHMARK(checkpoint_of_a_hundred_million_until_training_goes_on)
    ->Iterations(10)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace swapline
