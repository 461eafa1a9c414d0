#include "swapper/optimizer/saved_job.hpp"

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/optimizer/whole_names.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::optimizer {

SavedJob::SavedJob(aio::Engine& engine, const Paths& job, const ManifestChoice& choice,
                   Scope scope) {
  if (scope == Scope::store || !has_ranks(job)) {
    ranks.emplace_back(engine, job, choice);
  } else if (choice.checkpoint || choice.key) {
    open_ranks(engine, job, choice);
  } else {
    open_newest(engine, job);
  }
  if (scope == Scope::wholes || ranks.size() > 1) join_slices();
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
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (std::size_t index = 0; index < names[rank].size(); ++index) {
      if (names[rank][index].empty()) continue;
      add_holder(names[rank][index], layouts[rank]->info_of(layouts[rank]->parameters[index]),
                 rank);
    }
  }
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    for (const auto& tensor : ranks[rank].manifest.tensors) {
      const std::string name = (ranks.size() > 1 ? rank_prefix(rank) : "") + tensor->id;
      if (!index_.contains(name)) add_holder(name, info_of(*tensor), rank);
    }
  }
  for (Whole& whole : wholes_) std::ranges::stable_sort(whole.holders, {}, &Holder::first);
}

void SavedJob::add_holder(const std::string& name, SwapInfo info, std::size_t rank) {
  const auto [position, is_new] = index_.try_emplace(name, wholes_.size());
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
  Whole& whole = wholes_[index_.at(name)];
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
  if (!index_.contains(id)) fail_id(ErrorCode::unknown_id, id, "no rank has anything with this ID");
  return wholes_[index_.at(id)];
}

SwapInfo SavedJob::info(const std::string& id) const {
  return joined_ ? find(id).info : ranks.front().info(id);
}

std::vector<SwapInfo> SavedJob::list() const {
  std::vector<SwapInfo> all;
  for (const Whole& whole : wholes_) all.push_back(whole.info);
  if (joined_) return all;
  const SavedStore& only = ranks.front();
  const Layout& layout = only.optimizer.layout;
  all.reserve(layout.parameters.size() + only.manifest.tensors.size());
  for (const Parameter& parameter : layout.parameters) {
    if (parameter.partition.empty()) {
      all.push_back(layout.info_of(parameter));
    } else if (all.empty() || all.back().id != parameter.partition) {
      all.push_back(layout.info(parameter.partition));
    }
  }
  for (const auto& tensor : only.manifest.tensors) all.push_back(info_of(*tensor));
  return all;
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
