#include "swapper/optimizer/saved_job.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "aio/fail.hpp"
#include "swapper/optimizer/whole_names.hpp"
#include "swapper/store/drive_set.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::optimizer {
namespace {

bool has_parts(const Layout& layout) {
  return std::ranges::any_of(layout.parameters,
                             [](const Parameter& one) { return one.count < count_of(one.shape); });
}

unsigned newest_rank_count(aio::Engine& engine, const std::filesystem::path& home) {
  const std::optional<store::Manifest> newest = store::newest_readable_manifest(engine, home, true);
  return newest ? rank_count_of(*newest) : 0;
}

/// The subdirectories whose names begin with `prefix`, and that are a store's first drive.
Paths stores_below(const std::filesystem::path& folder, std::string_view prefix) {
  Paths found;
  for (const std::filesystem::directory_entry& entry : store::list_directory(folder)) {
    std::error_code gone;
    if (entry.path().filename().native().starts_with(prefix) && entry.is_directory(gone) &&
        ::access(entry.path().c_str(), R_OK | X_OK) == 0 &&
        !store::list_manifests(entry.path()).empty()) {
      found.push_back(entry.path());
    }
  }
  std::ranges::sort(found);
  return found;
}

[[noreturn]] void fail_choice(ErrorCode code, const std::filesystem::path& folder,
                              std::string problem, const Paths& stores) {
  for (const std::filesystem::path& store : stores) {
    problem +=
        fmt::format("\n  {}{}", in_quotes(store.native()), is_running(store) ? " (running)" : "");
  }
  throw file_error(code, folder, problem);
}

}  // namespace

Paths find_job(const Paths& given) {
  Paths paths = store::checked_paths(given);
  const std::filesystem::path& folder = paths.front();
  if (std::error_code absent; !std::filesystem::is_directory(folder, absent)) return paths;
  if (holds_store(paths_of_rank(paths, 0)) || !store::list_manifests(folder).empty()) return paths;
  if (const Paths ranks = stores_below(folder, "rank-"); !ranks.empty()) {
    if (ranks.front().filename() == rank_directory(0)) return paths;
    fail_choice(ErrorCode::missing_file, folder,
                "lacks the store of rank 0; these can be named one by one:", ranks);
  }
  const Paths scratch = stores_below(folder, "swapline-scratch-");
  if (scratch.size() > 1) {
    fail_choice(ErrorCode::invalid_argument, folder,
                "holds several scratch stores; name one:", scratch);
  }
  return scratch.empty() ? paths : scratch;
}

SavedJob::SavedJob(aio::Engine& engine, const Paths& job, const ManifestChoice& choice,
                   Scope scope) {
  if (scope == Scope::store || !has_ranks(job)) {
    ranks.emplace_back(engine, job, choice);
  } else if (choice.checkpoint || choice.key) {
    open_ranks(engine, job, choice);
  } else if (choice.prefers_checkpoint || !open_running(engine, job)) {
    open_newest(engine, job);
  }
  if (scope == Scope::wholes || ranks.size() > 1 ||
      (scope == Scope::portable && !has_parts(ranks.front().optimizer.layout))) {
    join_slices();
  }
}

/// Ranks publish each step at nearly the same time, so a few tries find all of them at one.
bool SavedJob::open_running(aio::Engine& engine, const Paths& job) {
  constexpr int most_attempts = 10;
  for (int attempt = 0; attempt < most_attempts; ++attempt) {
    ranks.clear();
    for (unsigned rank = 0; holds_store(paths_of_rank(job, rank)); ++rank) {
      const Paths own = paths_of_rank(job, rank);
      const std::filesystem::path home = store::Drives(engine, own, store::Access::read).home();
      if (!is_running(home)) break;
      ranks.emplace_back(engine, own, ManifestChoice{});
    }
    if (ranks.empty() || ranks.front().kind != store::ManifestKind::live) return false;
    // An unsynced manifest does not say how many ranks there are, but the checkpoints do.
    const std::filesystem::path home = ranks.front().drives.home();
    if (ranks.size() != newest_rank_count(engine, home)) return false;
    if (std::ranges::all_of(ranks, [&](const SavedStore& rank) {
          return rank.manifest.info.step == ranks.front().manifest.info.step &&
                 rank.kind == store::ManifestKind::live;
        })) {
      return true;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return false;
}

void SavedJob::open_ranks(aio::Engine& engine, const Paths& job, const ManifestChoice& choice) {
  ranks.clear();
  const CheckpointKey key =
      key_of(ranks.emplace_back(engine, paths_of_rank(job, 0), choice).manifest, 0);
  for (unsigned rank = 1; rank < key.rank_count; ++rank) {
    ranks.emplace_back(engine, paths_of_rank(job, rank), ManifestChoice{.key = key, .rank = rank});
  }
}

void SavedJob::open_newest(aio::Engine& engine, const Paths& job) {
  const Paths first = paths_of_rank(job, 0);
  const std::filesystem::path home = store::Drives(engine, first, store::Access::read).home();
  // A running job may retire each one while it is being opened.
  constexpr int most_attempts = 20;
  for (int attempt = 0; attempt < most_attempts; ++attempt) {
    for (const store::ManifestFile& file : list_checkpoints(home)) {
      try {
        return open_ranks(engine, job, {file.number});
      } catch (const Error& error) {
        if (error.code() != ErrorCode::unknown_id) throw;
      }
    }
  }
  throw file_error(ErrorCode::missing_file, job.front(),
                   "holds no checkpoint that all of its ranks have");
}

void SavedJob::join_slices() {
  joined_ = true;
  std::vector<const Layout*> layouts;
  for (const SavedStore& rank : ranks) layouts.push_back(&rank.optimizer.layout);
  const std::vector<std::vector<std::string>> names = whole_names(layouts);
  wholes_.reserve(names.front().size() + ranks.front().manifest.tensors.size());
  index_.reserve(wholes_.capacity());
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (std::size_t index = 0; index < names[rank].size(); ++index) {
      if (names[rank][index].empty()) continue;
      add_holder(names[rank][index], layouts[rank]->info_of(layouts[rank]->parameters[index]),
                 rank);
    }
  }
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const store::TensorRecord* tensor : ranks[rank].sorted_tensors()) {
      SwapInfo info = ranks[rank].info_of(*tensor);
      std::string name = (ranks.size() > 1 ? rank_prefix(rank) : "") + info.id;
      while (index_.contains(name)) name.insert(0, "tensors/");
      add_holder(name, std::move(info), rank);
    }
  }
  for (Whole& whole : wholes_) {
    std::ranges::sort(whole.holders, {},
                      [](const Holder& one) { return std::pair(one.first, one.rank); });
  }
}

void SavedJob::add_holder(const std::string& name, SwapInfo info, std::size_t rank) {
  const auto [position, is_new] = index_.try_emplace(name, wholes_.size());
  const std::size_t slot = position->second;
  if (is_new) {
    SwapInfo& joined = wholes_.emplace_back(Whole{info}).info;
    if (joined.kind == SwapKind::member)
      joined.kind = name == info.id ? SwapKind::named : SwapKind::unnamed;
    if (name != info.id) joined.aliases.clear();
    joined.id = name;
    joined.count = count_of(info.shape);
    joined.first = joined.offset = joined.state_bytes = 0;
    for (const std::string& alias : joined.aliases) index_.emplace(alias, wholes_.size() - 1);
  }
  Whole& whole = wholes_[slot];
  if (info.count == 0) return;
  if (whole.holders.empty()) whole.info.scale = info.scale;
  const auto facts = [](const SwapInfo& one) {
    return std::tie(one.dtype, one.shape, one.fields, one.scale);
  };
  if (facts(info) != facts(whole.info)) {
    fail_id(
        ErrorCode::layout_mismatch, name,
        "its slices do not fit together: rank {} has {} with the scale {}, and another {} with {}",
        rank, describe(info.dtype, info.shape), info.scale,
        describe(whole.info.dtype, whole.info.shape), whole.info.scale);
  }
  whole.info.steps = std::max(whole.info.steps, info.steps);
  whole.info.state_bytes += info.state_bytes;
  whole.holders.push_back({rank, std::move(info.id), info.first, info.count});
}

bool SavedJob::contains(const std::string& id) const {
  if (joined_) return index_.contains(id);
  return ranks.front().optimizer.layout.contains(id) || ranks.front().find_tensor(id) != nullptr;
}

const SavedJob::Whole& SavedJob::find(const std::string& id) const {
  const auto found = index_.find(id);
  if (found == index_.end())
    fail_id(ErrorCode::unknown_id, id, "the store has nothing with this ID");
  return wholes_[found->second];
}

SwapInfo SavedJob::info(const std::string& id) const {
  return joined_ ? find(id).info : ranks.front().info(id);
}

void SavedJob::for_each(const std::function<void(const SwapInfo&)>& visit) const {
  for (const Whole& whole : wholes_) visit(whole.info);
  if (joined_) return;
  const SavedStore& only = ranks.front();
  const Layout& layout = only.optimizer.layout;
  std::string_view partition;
  for (const Parameter& parameter : layout.parameters) {
    if (parameter.partition.empty()) {
      visit(layout.info_of(parameter));
    } else if (std::exchange(partition, parameter.partition) != parameter.partition) {
      visit(layout.info(parameter.partition));
    }
  }
  for (const store::TensorRecord* tensor : only.sorted_tensors()) visit(only.info_of(*tensor));
}

std::vector<SwapInfo> SavedJob::list() const {
  std::vector<SwapInfo> all;
  for_each([&](const SwapInfo& info) { all.push_back(info); });
  return all;
}

StoreSummary SavedJob::summary() const {
  const SavedStore& first = ranks.front();
  StoreSummary summary{.format_version = first.manifest.version,
                       .manifest = first.manifest.info,
                       .is_checkpoint = first.kind == store::ManifestKind::checkpoint,
                       .has_writer = first.has_writer,
                       .ranks = std::max<unsigned>(rank_count_of(first.manifest), ranks.size())};
  for (const Group& group : first.optimizer.layout.groups) summary.rules.push_back(group.rule);
  for (const SavedStore& rank : ranks) {
    const std::deque<Tile>& tiles = rank.optimizer.layout.tiles;
    summary.tiles += tiles.size();
    summary.stale_tiles +=
        std::ranges::count_if(tiles, [](const Tile& tile) { return tile.state.dirty; });
    summary.lifetime_bytes_written += rank.manifest.lifetime_bytes_written;
    summary.extra_bytes += rank.manifest.extra.size();
    const std::size_t base = summary.drives.size();
    for (std::size_t drive = 0; drive < rank.drives.count(); ++drive) {
      const aio::File& file = rank.drives.file(drive);
      summary.drives.push_back({file.path().parent_path(), file.size()});
    }
    for (const store::ExtentRef& extent : rank.manifest.all_extents()) {
      summary.drives[base + extent->drive].used_bytes += extent->size;
    }
  }
  return summary;
}

bool SavedJob::any_tile(const std::string& id,
                        const std::function<bool(const SavedStore&, const Tile&)>& test) const {
  const auto in_store = [&](const SavedStore& store, const std::string& own) {
    const Layout& layout = store.optimizer.layout;
    return layout.contains(own) &&
           std::ranges::any_of(layout.tiles_of(layout.find(own)),
                               [&](const Tile* tile) { return test(store, *tile); });
  };
  if (!joined_) return in_store(ranks.front(), id);
  return std::ranges::any_of(find(id).holders, [&](const Holder& holder) {
    return in_store(ranks[holder.rank], holder.id);
  });
}

void SavedJob::read(std::span<const FieldRead> items) {
  if (!joined_) return ranks.front().read(items);
  std::vector<std::vector<FieldRead>> shares(ranks.size());
  for (const FieldRead& item : items) {
    const Whole& whole = find(item.id.text());
    const DType dtype = item.out.dtype;
    store::concerning(item.id.text(), [&] {
      store::checked_range(dtype, whole.info.count, dtype, item.first, item.out.count());
    });
    const std::uint64_t end = item.first + item.out.count();
    std::uint64_t next = item.first;
    for (const Holder& holder : whole.holders) {
      const std::uint64_t stop = std::min(end, holder.first + holder.count);
      if (holder.first > next || stop <= next) continue;
      std::byte* const out =
          static_cast<std::byte*>(item.out.data) + bytes_of(dtype, next - item.first);
      shares[holder.rank].push_back({holder.id,
                                     item.field,
                                     {out, dtype, {stop - next}, item.out.place},
                                     next - holder.first});
      next = stop;
    }
    if (next < end)
      fail_id(ErrorCode::layout_mismatch, item.id.text(), "no rank holds its element {}", next);
  }
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) ranks[rank].read(shares[rank]);
}

}  // namespace swapline::optimizer
