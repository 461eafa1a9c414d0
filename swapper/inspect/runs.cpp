#include "swapper/inspect/runs.hpp"

#include <algorithm>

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
  for (auto first = runs.begin(); first != runs.end();) {
    const auto last = std::find_if(first, runs.end(), [&](const Run& run) {
      return run.drives != first->drives || run.extents[0].drive != first->extents[0].drive;
    });
    for (auto run = first; run != last; ++run) {
      run->position = static_cast<double>(run - first) / static_cast<double>(last - first);
      total += run->size();
    }
    first = last;
  }
  std::ranges::sort(runs, {}, &Run::position);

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
