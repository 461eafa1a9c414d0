// The pipeline's own cost, on any machine. The simulated GPU copies with a core of the host.

#include <benchmark/benchmark.h>

#include "aio/seams.hpp"
#include "tests/support/gpu.hpp"

namespace swapline {
namespace {

void a_gibibyte_from_a_simulated_gpu_and_back(benchmark::State& state) {
  const auto runtime = testing::make_simulated_gpu()->runtime();
  const auto memory = runtime->allocate(0, 1_GiB);
  runtime->copy_now(0, memory.get(), testing::random_bytes(1_GiB, 1).data(), 1_GiB);
  const TensorView view{memory.get(), DType::u8, {1_GiB}, Place::cuda(0)};
  Store store({.paths = {std::filesystem::current_path()},
               .memory = state.range() * 1_MiB,
               .durable = false,
               .io = {.seams = std::make_shared<aio::Seams>(aio::Seams{.devices = runtime})}});
  const auto rate_of = [](const auto& transfer) {
    const auto start = std::chrono::steady_clock::now();
    transfer().wait();
    return 1_GiB / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  store.put("tensor", view).wait();  // So that no new blocks are written.
  store.erase("tensor");
  while (state.KeepRunning()) {
    state.counters["write"] = rate_of([&] { return store.put("tensor", view); });
    state.counters["read"] = rate_of([&] { return store.get("tensor", view); });
  }
}
BENCHMARK(a_gibibyte_from_a_simulated_gpu_and_back)
    ->Arg(64)
    ->Arg(256)
    ->ArgName("budget_MiB")
    ->Iterations(1)
    ->UseRealTime()
    ->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace swapline
