#include "swapper/inspect/runs.hpp"

#include <algorithm>

namespace swapline::inspect {
namespace {

// Reading over a gap this small costs less than a request of its own.
constexpr std::uint64_t largest_gap = 32_KiB;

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

void put_in_order(std::vector<store::Location>& extents) {
  std::ranges::sort(extents, {}, order_of);
  extents.erase(std::ranges::unique(extents).begin(), extents.end());
}

aio::Task Run::read(std::byte* memory) const {
  return drives->transfer(Direction::read, extents.front().drive, start(), {memory, size()},
                          start() + size() - extents.back().end());
}

void add_runs(std::vector<Run>& runs, store::Drives& drives,
              std::span<const store::Location> extents, std::uint64_t longest) {
  while (!extents.empty()) {
    const store::Location& first = extents.front();
    std::size_t count = 1;
    for (; count < extents.size(); ++count) {
      const store::Location& next = extents[count];
      const std::uint64_t end = extents[count - 1].end();
      if (next.drive != first.drive || next.offset < end || next.offset - end > largest_gap ||
          next.end() - round_down(first.offset) > longest) {
        break;
      }
    }
    runs.push_back({&drives, extents.first(count)});
    extents = extents.subspan(count);
  }
}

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
