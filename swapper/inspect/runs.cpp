#include "swapper/inspect/runs.hpp"

namespace swapline::inspect {
namespace {

struct Work {
  aio::Engine& engine;
  const std::function<aio::Task(const Run&, std::byte*)>& job;
  std::atomic<std::uint64_t> done = 0;
  std::atomic<bool> cancelled = false;
};

aio::Task perform(Work& work, const Run& run) {
  if (work.cancelled) co_return;
  const aio::Lease staging = co_await work.engine.pool.stage(run.size());
  co_await work.job(run, staging.data());
  work.done += run.size();
}

aio::Task perform_all(Work& work, const std::vector<Run>& runs) {
  co_await work.engine.workers.enter();
  const auto job = [&](std::size_t index) { return perform(work, runs[index]); };
  co_await work.engine.workers.for_each(runs.size(), work.engine.disk.depth(), job);
}

}  // namespace

void for_each_run(aio::Engine& engine, std::vector<Run>& runs, const Settings& settings,
                  const std::function<aio::Task(const Run&, std::byte*)>& job) {
  std::uint64_t total = 0;
  for (const Run& run : runs) total += run.size();
  interleave(runs);

  Work work{engine, job};
  const Transfer all = engine.operations.launch(perform_all(work, runs));
  try {
    do {
      if (settings.progress) settings.progress(work.done, total);
    } while (!all.done(std::chrono::milliseconds(50)));
  } catch (...) {
    work.cancelled = true;
    throw;
  }
  all.wait();
  if (settings.progress) settings.progress(total, total);
}

}  // namespace swapline::inspect
