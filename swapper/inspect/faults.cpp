#include "swapper/inspect/faults.hpp"

#include "swapper/optimizer/saved_store.hpp"

namespace swapline::inspect {

Faults::Faults(aio::Engine& engine, std::span<const Share* const> shares,
               const Settings& settings) {
  std::map<store::Drives*, std::vector<store::Location>> by_store;
  for (const Share* share : shares) {
    std::vector<store::Location>& extents = by_store[share->drives];
    extents.append_range(share->extents);
  }
  std::vector<Run> runs;
  for (auto& [drives, extents] : by_store) {
    put_in_order(extents);
    add_runs(runs, *drives, extents, engine.run_size());
    for (const store::Location& extent : extents) bytes_checked_ += extent.size;
  }
  for_each_run(engine, runs, settings,
               [this](const Run& run, std::byte* memory) { return check(run, memory); });
}

aio::Task Faults::check(Run run, std::byte* memory) {
  bool is_read = false;
  try {
    co_await run.read(memory);
    is_read = true;
  } catch (const Error& error) {
    if (run.extents.size() == 1) add(*run.drives, run.extents.front(), error);
  }
  for (const store::Location& extent : run.extents) {
    if (!is_read && run.extents.size() > 1) {
      const Run alone{run.drives, {&extent, 1}};  // A bad sector spoils only its own extents.
      co_await check(alone, memory);
    }
    try {
      if (is_read) run.drives->verify(extent, memory + (extent.offset - run.start()));
    } catch (const Error& error) {
      add(*run.drives, extent, error);
    }
  }
}

void Faults::add(const store::Drives& drives, const store::Location& extent, const Error& error) {
  const std::lock_guard lock(mutex_);
  problems_.emplace(Key{&drives, store::order_of(extent)}, error.what());
}

std::vector<Damage> Faults::in(const Share& share) const {
  if (problems_.empty() || !share.key) return {};
  std::vector<Damage> found;
  const auto look = [&](const std::string& id, const std::vector<store::ExtentRef>& extents) {
    for (const store::ExtentRef& extent : extents) {
      const auto problem = problems_.find({share.drives, store::order_of(*extent)});
      if (problem != problems_.end())
        found.push_back({id, share.drives->file(extent->drive).path(), problem->second});
    }
  };
  const store::Manifest manifest = share.read();
  const optimizer::Layout layout = optimizer::read_section(manifest).layout;
  for (const optimizer::Tile& tile : layout.tiles) {
    const std::vector<store::ExtentRef> extents = tile.saved_extents();
    for (const optimizer::Segment& segment : tile.segments)
      look(layout.parameters[segment.parameter].id, extents);
  }
  for (const auto& tensor : manifest.tensors)
    look(optimizer::id_of(*tensor, layout), tensor->extents);
  if (found.empty()) look("", manifest.all_extents());  // Of a section that is not known here.
  return found;
}

}  // namespace swapline::inspect
