#include "swapper/store/runs.hpp"

#include <algorithm>
#include <optional>
#include <ranges>

namespace swapline::store {
namespace {

aio::Task check_run(const Run& run, aio::Pool& pool) {
  const aio::Lease staging = co_await pool.stage(run.size());
  co_await run.read(staging.data());
  for (const Location& extent : run.extents)
    run.drives->verify(extent, staging.data() + (extent.offset - run.start()));
}

}  // namespace

void put_in_order(std::vector<Location>& extents) {
  std::ranges::sort(extents, {}, order_of);
  extents.erase(std::ranges::unique(extents).begin(), extents.end());
}

aio::Task Run::read(std::byte* memory) const {
  return drives->transfer(Direction::read, extents.front().drive, start(), {memory, size()},
                          start() + size() - extents.back().end());
}

void add_runs(std::vector<Run>& runs, Drives& drives, std::span<const Location> extents,
              std::uint64_t longest) {
  while (!extents.empty()) {
    const Location& first = extents.front();
    std::size_t count = 1;
    for (; count < extents.size(); ++count) {
      const Location& next = extents[count];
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

void interleave(std::vector<Run>& runs) {
  const auto on_one_drive = [](const Run& one, const Run& other) {
    return one.drives == other.drives && one.extents[0].drive == other.extents[0].drive;
  };
  for (const auto of_drive : runs | std::views::chunk_by(on_one_drive)) {
    for (const auto [index, run] : std::views::enumerate(of_drive))
      run.position = static_cast<double>(index) / static_cast<double>(of_drive.size());
  }
  std::ranges::sort(runs, {}, &Run::position);
}

void require_whole(aio::Engine& engine, Drives& drives, const Manifest& manifest) {
  std::vector<Location> extents;
  for (const ExtentRef& extent : manifest.all_extents()) extents.push_back(*extent);
  put_in_order(extents);
  std::vector<Run> runs;
  add_runs(runs, drives, extents, engine.run_size());
  interleave(runs);

  // A writer with a larger budget may have left an extent that this staging cannot hold.
  std::uint64_t largest = 0;
  for (const Run& run : runs) largest = std::max(largest, run.size());
  std::optional<aio::Pool> wider;
  if (largest > engine.pool.staging_size()) wider.emplace(largest, largest, engine.workers);

  aio::run_blocking(engine.workers.for_each(
      runs.size(), engine.disk.depth(),
      [&](std::size_t index) { return check_run(runs[index], wider ? *wider : engine.pool); }));
}

}  // namespace swapline::store
