#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <random>

#include "swapline/activations.hpp"
#include "swapline/store.hpp"
#include "swapper/store/scratch.hpp"

namespace swapline {
namespace {

std::vector<std::uint64_t> random_words(std::size_t bytes) {
  std::vector<std::uint64_t> words(bytes / sizeof(std::uint64_t));
  std::ranges::generate(words, std::mt19937_64(bytes));
  return words;
}

template <class Action>
void time_phase(benchmark::State& state, const char* name, Action action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  state.counters[name] =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void a_million_tensors_of_1_kib(benchmark::State& state) {
  std::vector<std::uint64_t> words = random_words(1'000'000 * 1_KiB);
  std::vector<PutItem> puts;
  std::vector<GetItem> gets;
  for (std::size_t at = 0; at < words.size(); at += 128) {
    gets.push_back({fmt::format("tensor.{}", gets.size()), {&words[at], DType::u64, {128}}});
    puts.push_back({gets.back().id, gets.back().tensor});
  }
  while (state.KeepRunning()) {
    const store::ScratchDirectory directory(std::filesystem::current_path());
    const StoreOptions options{.paths = {directory.path()}};
    std::optional<Store> store(options);
    time_phase(state, "put_s", [&] { store->put(puts).wait(); });
    time_phase(state, "commit_s", [&] { store->commit(); });
    time_phase(state, "close_s", [&] { store.reset(); });
    time_phase(state, "open_s", [&] { store.emplace(options); });
    time_phase(state, "get_s", [&] { store->get(gets).wait(); });
  }
}
BENCHMARK(a_million_tensors_of_1_kib)->Iterations(1)->UseRealTime()->Unit(benchmark::kSecond);

void a_gibibyte_of_activations_out_and_back(benchmark::State& state) {
  std::vector<std::uint64_t> words = random_words(state.range(0) * 1_KiB);
  const TensorView view{words.data(), DType::u64, {words.size()}};
  ActivationOffload offload(
      {.paths = {std::filesystem::current_path()}, .memory = state.range(1) * 1_MiB});
  while (state.KeepRunning()) {
    std::vector<SavedActivation> saved;
    while (saved.size() < 1_GiB / view.bytes()) saved.push_back(offload.save(view));
    for (; !saved.empty(); saved.pop_back()) offload.load(saved.back(), view).wait();
  }
  state.SetBytesProcessed(static_cast<std::int64_t>(2_GiB) * state.iterations());
}
BENCHMARK(a_gibibyte_of_activations_out_and_back)
    ->ArgsProduct({{64, 16384}, {128, 1200}})
    ->ArgNames({"KiB", "budget_MiB"})
    ->Iterations(4)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace swapline
