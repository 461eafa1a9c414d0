#include "swapper/optimizer/agreement.hpp"

#include <fcntl.h>

#include <algorithm>
#include <random>

#include "aio/fail.hpp"
#include "swapper/optimizer/saved_store.hpp"
#include "swapper/optimizer/together.hpp"

namespace swapline::optimizer {
namespace {

using Keys = std::vector<CheckpointKey>;

constexpr const char* from_peer = "a message from another rank";

void encode(store::Encoder& out, const Keys& keys) {
  out.number(keys.size());
  for (const CheckpointKey& key : keys) out.fixed(key);
}

Keys decode(store::Decoder& in) {
  Keys keys(in.count(sizeof(CheckpointKey)));
  for (CheckpointKey& key : keys) key = in.fixed<CheckpointKey>();
  return keys;
}

[[noreturn]] void fail_missing(std::size_t rank) {
  fail(ErrorCode::missing_file,
       "the ranks have no checkpoint in common: the store of rank {} is missing, or is another "
       "job's",
       rank);
}

/// Rank 0's checkpoints up to the newest that all of its ranks have, or none for a new job.
Keys up_to_newest_whole(const std::vector<Keys>& all) {
  for (Keys kept = all.front(); !kept.empty(); kept.pop_back()) {
    const CheckpointKey& key = kept.back();
    bool is_whole = true;
    for (std::size_t rank = 0; rank < key.rank_count && key.serial > 0; ++rank) {
      if (rank >= all.size() || all[rank].empty()) fail_missing(rank);
      is_whole = is_whole && std::ranges::contains(all[rank], key);
    }
    if (key.serial > 0 && is_whole) return kept;
  }
  // A checkpoint that only some ranks finished counts for nothing if they all still have their
  // start.
  for (const Keys& keys : all) {
    for (const CheckpointKey& key : keys) {
      for (std::size_t rank = 0; rank < key.rank_count && key.serial > 0; ++rank) {
        const auto is_start = [&](const CheckpointKey& other) {
          return other.serial == 0 && std::ranges::contains(keys, other);
        };
        if (rank >= all.size() || std::ranges::none_of(all[rank], is_start)) fail_missing(rank);
      }
    }
  }
  return {};
}

}  // namespace

std::optional<Ranks> agreeing_ranks(const SwapperOptions& options) {
  const std::optional<Ranks>& ranks = options.ranks;
  if (ranks && (ranks->rank >= ranks->count || !ranks->all_gather)) {
    fail(ErrorCode::invalid_argument, "ranks needs a rank below its count, and all_gather");
  }
  if (!options.durable) return std::nullopt;
  if (ranks || !has_ranks(store::checked_paths(options.paths))) return ranks;
  return Ranks{0, 1, [](const std::string& own) { return std::vector{own}; }};
}

Paths own_paths(const SwapperOptions& options) {
  const Paths job = store::checked_paths(options.paths);
  const std::optional<Ranks> ranks = agreeing_ranks(options);
  return ranks ? paths_of_rank(job, ranks->rank) : job;
}

Agreement::Agreement(Ranks ranks, Paths job, store::TensorStore& store)
    : ranks_(std::move(ranks)),
      job_(std::move(job)),
      engine_(store.volume.engine),
      history_(store.volume.history) {
  history_.retire_only_on_request();
  std::random_device entropy;
  store::Encoder proposal;
  proposal.fixed(std::uniform_int_distribution<std::uint64_t>()(entropy));
  nonce_ = store::Decoder(exchange(proposal.bytes).front(), from_peer).fixed<std::uint64_t>();

  const Keys kept = up_to_newest_whole(gather_keys());
  if (!kept.empty() && kept.back().rank_count != ranks_.count) to_share_out_ = kept.back();
  together([&] { return_to(kept, store); });
  remove_departed();
}

std::vector<std::string> Agreement::exchange(const std::string& own) const {
  std::vector<std::string> all = ranks_.all_gather(own);
  if (all.size() != ranks_.count) {
    fail(ErrorCode::invalid_argument, "all_gather returned {} messages for {} ranks", all.size(),
         ranks_.count);
  }
  return all;
}

void Agreement::together(const std::function<void()>& action) const {
  optimizer::together([this](const std::string& own) { return exchange(own); }, action);
}

/// Every store's checkpoints, oldest first. Rank 0 also speaks for the ranks that have departed.
std::vector<Keys> Agreement::gather_keys() {
  store::Encoder message;
  together([&] {
    Keys own;
    for (const CheckpointInfo& info : history_.checkpoints()) {
      if (!info.damage.empty()) continue;
      own.push_back(inherited_[info.number] = key_of(history_.load(info.number), ranks_.rank));
    }
    encode(message, own);
    std::vector<Keys> departed;
    for (unsigned rank = ranks_.count;
         ranks_.rank == 0 && store::file_exists(paths_of_rank(job_, rank).front()); ++rank) {
      const auto is_needed = [&](const CheckpointKey& key) { return rank < key.rank_count; };
      const bool may_matter = own.empty() || std::ranges::any_of(own, is_needed);
      departed.push_back(may_matter ? keys_of_departed(rank) : Keys());
    }
    message.number(departed.size());
    for (const Keys& keys : departed) encode(message, keys);
  });
  std::vector<Keys> all(ranks_.count);
  std::size_t rank = 0;
  for (const std::string& received : exchange(message.bytes)) {
    store::Decoder in(received, from_peer);
    all[rank++] = decode(in);
    for (std::size_t left = in.count(1); left > 0; --left) all.push_back(decode(in));
  }
  stores_ = all.size();
  return all;
}

Keys Agreement::keys_of_departed(unsigned rank) {
  const Paths paths = paths_of_rank(job_, rank);
  // A crash may have left it half made, or half removed.
  const auto has_none = [](const auto& path) { return list_checkpoints(path).empty(); };
  if (store::is_being_removed(paths) || std::ranges::all_of(paths, has_none)) return {};
  const store::Drives drives(engine_, paths, store::Access::read);
  Keys keys;
  for (const store::ManifestFile& file : list_checkpoints(drives.home())) {
    keys.push_back(
        key_of(drives.read_manifest({drives.home() / file.name(), O_RDONLY}, store::unowned_extent),
               rank));
    if (keys.back().serial > 0) departed_progress_.push_back(drives.home() / file.name());
  }
  return keys;
}

void Agreement::return_to(const Keys& kept, store::TensorStore& store) {
  const auto newest = std::ranges::find_if(
      inherited_, [&](const auto& entry) { return !kept.empty() && entry.second == kept.back(); });
  if (newest != inherited_.end()) {
    store::Manifest manifest = history_.load(newest->first);
    history_.remove_after(newest->first);
    store.reset(to_share_out_ ? store::Manifest() : std::move(manifest));
    return;
  }
  store.reset({});
  store::Manifest empty;
  add_key_to(empty);
  history_.checkpoint(std::move(empty), {}).wait();
  // The departed cannot do for themselves what follows, and must not outlast the starts.
  for (const auto& manifest : kept.empty() ? departed_progress_ : Paths()) {
    store::remove_file(engine_, manifest);
    store::sync_directory(engine_, manifest.parent_path());
  }
  // Earlier starts stay: they are how the ranks know that an unfinished checkpoint was the first.
  for (const auto& [number, key] : inherited_) {
    if (key.serial > 0 && !std::ranges::contains(kept, key)) history_.remove(number);
  }
}

void Agreement::confirm_previous() {
  // Numbers only grow, so the previous checkpoint is durable if the list reaches it.
  const std::vector<CheckpointInfo> durable = history_.checkpoints();
  const bool made_it =
      previous_number_ && !durable.empty() && durable.back().number == *previous_number_;
  const std::vector<std::string> reports = exchange(made_it ? "durable" : "");
  ++serial_;
  if (std::ranges::none_of(reports, &std::string::empty)) {
    history_.retire_before(*previous_number_);
    remove_departed();
  }
  previous_number_.reset();
}

void Agreement::add_key_to(store::Manifest& manifest) {
  add_key(manifest, {nonce_, serial_, ranks_.count}, ranks_.rank);
  previous_number_ = history_.next_number();
}

void Agreement::remove_departed() {
  if (ranks_.rank != 0 || stores_ == ranks_.count) return;
  std::uint64_t needed = ranks_.count;
  for (const CheckpointInfo& info : history_.checkpoints()) {
    if (!info.damage.empty()) return;  // Nothing says which stores it needs.
    if (inherited_.contains(info.number))
      needed = std::max(needed, inherited_.at(info.number).rank_count);
  }
  // From the last, so that a crash leaves no gap behind which a store would be overlooked.
  for (; stores_ > needed; --stores_)
    store::remove_store(engine_, paths_of_rank(job_, stores_ - 1));
}

}  // namespace swapline::optimizer
