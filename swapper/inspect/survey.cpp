#include "swapper/inspect/survey.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <thread>

#include "aio/fail.hpp"
#include "swapper/inspect/faults.hpp"
#include "swapper/optimizer/saved_job.hpp"
#include "swapper/store/drive_set.hpp"

namespace swapline::inspect {
namespace {

using store::ManifestFile;
using store::ManifestKind;

bool is_damage(const Error& error) {
  // Without a file, the first drive was not among the paths given.
  const bool is_lost = error.code() == ErrorCode::missing_file && !error.file().empty();
  return is_lost || error.code() == ErrorCode::corrupt || error.system_errno() == EIO;
}

/// Neither an empty store's manifest nor the empty checkpoint with which a rank's store begins.
bool is_listed(const Share& share) {
  if (share.file.kind != ManifestKind::checkpoint) return true;
  return share.file.number > 0 && (!share.key || share.key->serial > 0);
}

bool is_complete(const Checkpoint& checkpoint) {
  return checkpoint.status.is_checkpoint && checkpoint.status.missing_ranks.empty();
}

std::vector<ManifestFile> manifests_that_count(const std::filesystem::path& home,
                                               bool latest_step) {
  std::vector<ManifestFile> files = store::list_manifests(home);
  const bool is_scratch =
      !std::ranges::contains(files, ManifestKind::checkpoint, &ManifestFile::kind);
  latest_step = latest_step && (is_scratch || optimizer::is_running(home));
  std::erase_if(files, [](const ManifestFile& file) { return file.kind == ManifestKind::retired; });
  if (files.empty())
    throw file_error(ErrorCode::missing_file, home, "holds a store's data, but no manifest");
  const std::uint64_t newest = files.back().number;
  std::erase_if(files, [&](const ManifestFile& file) {
    return file.kind == ManifestKind::live && !(latest_step && file.number == newest);
  });
  return files;
}

/// Thrown where a writer has removed a manifest between its being listed and pinned.
struct Retired : std::exception {};

aio::File pin(const std::filesystem::path& path) {
  try {
    aio::File file(path, O_RDONLY);
    if (file.lock(aio::LockKind::shared) && !file.is_deleted()) return file;
  } catch (const Error& error) {
    if (error.code() != ErrorCode::missing_file) throw;
  }
  throw Retired();
}

}  // namespace

std::string describe(const CheckpointInfo& info) {
  return fmt::format("checkpoint {}{}", info.number,
                     info.name.empty() ? "" : " (" + in_quotes(info.name) + ")");
}

Survey::Survey(aio::Engine& engine, const optimizer::Paths& job, bool latest_steps)
    : paths(optimizer::find_job(job)), is_job(optimizer::has_ranks(paths)), engine_(engine) {
  if (!is_job && !optimizer::holds_store(paths) && store::list_manifests(paths.front()).empty())
    throw file_error(ErrorCode::missing_file, paths.front(), "holds no Swapline store");
  // A running job may move on between one rank's being read and the next one's.
  constexpr int most_attempts = 100;
  for (int attempt = 1;; ++attempt) {
    try {
      look(latest_steps);
      const bool is_torn = has_writer && std::ranges::none_of(checkpoints, is_complete) &&
                           std::ranges::any_of(checkpoints, [](const Checkpoint& one) {
                             return one.status.is_checkpoint;
                           });
      if (!is_torn || attempt == most_attempts) break;
    } catch (const Retired&) {
      if (attempt == most_attempts) {
        throw file_error(ErrorCode::locked, paths.front(),
                         "changes faster than its manifests can be opened");
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  count_bytes();
}

void Survey::look(bool latest_steps) {
  checkpoints.clear();
  damage.clear();
  ranks.clear();
  has_writer = false;
  std::uint64_t needed = 1;
  for (unsigned rank = 0;
       rank < needed || (is_job && optimizer::holds_store(optimizer::paths_of_rank(paths, rank)));
       ++rank) {
    open_rank(rank, latest_steps);
    // No checkpoint needs this one, and a crash may have left it half made or half removed.
    if (rank >= needed && !ranks.back().drives) {
      ranks.pop_back();
      damage.pop_back();
      break;
    }
    for (const Share& share : ranks.front().shares) {
      if (is_job && share.key && is_listed(share)) needed = std::max(needed, share.key->rank_count);
    }
    // A folder that lacks this many is not the job's whole folder, and one message says so.
    constexpr std::size_t most_missing = 64;
    if (damage.size() > most_missing && !ranks.back().drives) break;
  }
  // Only now, since all should be pinned at nearly the same moment, and decoding takes time.
  for (unsigned rank = 1; rank < ranks.size(); ++rank) {
    for (Share& share : ranks[rank].shares) read_share(share, rank);
  }
  match_checkpoints();
}

void Survey::open_rank(unsigned rank, bool latest_steps) {
  RankStore& own = ranks.emplace_back(is_job ? optimizer::paths_of_rank(paths, rank) : paths);
  try {
    store::Drives& drives = own.drives.emplace(engine_, own.paths, store::Access::read);
    has_writer |= optimizer::is_running(drives.home());
    for (const ManifestFile& file : manifests_that_count(drives.home(), latest_steps))
      own.shares.push_back({&drives, file, pin(drives.home() / file.name()), {file.number}});
  } catch (const Error& error) {
    if (!is_damage(error)) throw;
    own.shares.clear();
    own.drives.reset();
    damage.push_back({"", error.file(), error.what()});
  }
  if (rank > 0) return;
  for (Share& share : own.shares) read_share(share, 0);
}

void Survey::read_share(Share& share, unsigned rank) {
  try {
    const store::Manifest manifest = share.read();
    if (manifest.info.number != share.file.number)
      throw file_error(ErrorCode::corrupt, manifest.file, "has been renamed");
    optimizer::read_section(manifest);
    // Only a checkpoint that a job has taken says whose it is.
    const bool is_placed =
        is_job && share.file.kind == ManifestKind::checkpoint && share.file.number > 0;
    share.key = optimizer::key_of(manifest, is_placed ? rank : optimizer::owner_of(manifest));
    share.info = manifest.info;
    for (const store::ExtentRef& extent : manifest.all_extents()) share.extents.push_back(*extent);
  } catch (const Error& error) {
    const bool has_damaged_version =
        error.code() == ErrorCode::newer_format && !store::ends_in_its_checksum(engine_, share.pin);
    if (!is_damage(error) && !has_damaged_version) throw;
    share.info.damage = error.what();
    damage.push_back({"", share.pin.path(), error.what()});
    if (rank == 0 && is_listed(share)) damage.back().checkpoints = {share.file.number};
  }
}

void Survey::match_checkpoints() {
  for (const Share& share : ranks.front().shares) {
    if (!is_listed(share) || share.file.kind != ManifestKind::checkpoint) continue;
    Checkpoint& checkpoint = checkpoints.emplace_back(Checkpoint{{share.info}, {&share}});
    if (!share.key) continue;
    checkpoint.status.ranks = share.key->rank_count;
    if (is_job) match(checkpoint, *share.key);
  }
  Checkpoint latest{{.info = {}, .is_checkpoint = false, .ranks = 0}};
  for (const RankStore& rank : ranks) {
    if (rank.shares.empty() || rank.shares.back().file.kind != ManifestKind::live) continue;
    const Share& share = rank.shares.back();
    if (latest.status.ranks++ == 0 || !share.info.damage.empty()) latest.status.info = share.info;
    latest.shares.push_back(&share);
  }
  if (!latest.shares.empty()) checkpoints.push_back(std::move(latest));
}

void Survey::match(Checkpoint& checkpoint, const optimizer::CheckpointKey& key) {
  for (unsigned rank = 1; rank < std::min<std::uint64_t>(key.rank_count, ranks.size()); ++rank) {
    const std::deque<Share>& shares = ranks[rank].shares;
    const auto found = std::ranges::find_if(shares, [&](const Share& share) {
      return share.file.kind == ManifestKind::checkpoint && share.key == key;
    });
    checkpoint.shares.push_back(found == shares.end() ? nullptr : &*found);
    if (found == shares.end()) checkpoint.status.missing_ranks.push_back(rank);
  }
}

void Survey::count_bytes() {
  for (const RankStore& rank : ranks) {
    std::vector<std::pair<const store::Location*, CheckpointStatus*>> uses;
    for (Checkpoint& checkpoint : checkpoints) {
      for (const Share* share : checkpoint.shares) {
        if (share == nullptr || !rank.drives || share->drives != &*rank.drives) continue;
        for (const store::Location& extent : share->extents)
          uses.emplace_back(&extent, &checkpoint.status);
      }
    }
    std::ranges::sort(uses, {}, [](const auto& use) { return store::order_of(*use.first); });
    for (std::size_t index = 0; index < uses.size(); ++index) {
      const auto [extent, status] = uses[index];
      const bool is_shared = (index > 0 && *uses[index - 1].first == *extent) ||
                             (index + 1 < uses.size() && *uses[index + 1].first == *extent);
      status->bytes += extent->size;
      status->own_bytes += is_shared ? 0 : extent->size;
    }
  }
}

Checkpoint& Survey::find(const CheckpointId& id) {
  Checkpoint* found = nullptr;
  for (Checkpoint& one : checkpoints) {
    const CheckpointInfo& info = one.status.info;
    const bool matches =
        id == CheckpointId(info.number) || (!info.name.empty() && id == CheckpointId(info.name));
    if (matches && one.status.is_checkpoint && (found == nullptr || is_complete(one))) found = &one;
  }
  if (found != nullptr) return *found;
  // The one that is wanted may be among those that cannot be read.
  if (!damage.empty() && (!ranks.front().drives || std::holds_alternative<std::string>(id)))
    throw Error(ErrorCode::corrupt, damage.front().problem, {.file = damage.front().file});
  throw file_error(ErrorCode::unknown_id, paths.front(),
                   "has no checkpoint " + optimizer::describe({id}));
}

Checkpoint& Survey::newest() {
  const auto found = std::find_if(checkpoints.rbegin(), checkpoints.rend(), is_complete);
  if (found != checkpoints.rend()) return *found;
  if (!damage.empty())
    throw Error(ErrorCode::corrupt, damage.front().problem, {.file = damage.front().file});
  throw file_error(
      ErrorCode::unknown_id, paths.front(),
      checkpoints.empty() ? "has no checkpoint" : "has no checkpoint that all of its ranks have");
}

void Survey::require_whole(const Checkpoint& checkpoint) const {
  const CheckpointStatus& status = checkpoint.status;
  if (!status.info.damage.empty())
    fail(ErrorCode::corrupt, "{} is not whole: {}", describe(status.info), status.info.damage);
  if (status.missing_ranks.empty()) return;
  fail(damage.empty() ? ErrorCode::missing_file : ErrorCode::corrupt,
       "{} is not whole: rank {} does not have it{}", describe(status.info),
       status.missing_ranks.front(), damage.empty() ? "" : "; " + damage.front().problem);
}

void Survey::verify(std::span<Checkpoint* const> chosen, const Settings& settings) {
  std::vector<const Share*> shares;
  for (const Checkpoint* checkpoint : chosen) {
    std::ranges::copy_if(checkpoint->shares, std::back_inserter(shares),
                         [](const Share* share) { return share != nullptr; });
  }
  const Faults faults(engine_, shares, settings);
  bytes_checked_ += faults.bytes_checked();
  std::map<std::pair<std::string, std::string>, std::size_t> positions;
  for (Checkpoint* checkpoint : chosen) {
    CheckpointInfo& info = checkpoint->status.info;
    for (const Share* share : checkpoint->shares) {
      for (Damage& one : share != nullptr ? faults.in(*share) : std::vector<Damage>()) {
        if (info.damage.empty()) info.damage = in_quotes(one.id) + ": " + one.problem;
        const auto [position, is_new] = positions.try_emplace({one.id, one.file}, damage.size());
        if (is_new) damage.push_back(std::move(one));
        std::vector<std::uint64_t>& spoiled = damage[position->second].checkpoints;
        if (spoiled.empty() || spoiled.back() != info.number) spoiled.push_back(info.number);
      }
    }
  }
}

Health Survey::health() const {
  Health health{.damage = damage, .has_writer = has_writer, .bytes_checked = bytes_checked_};
  for (const Checkpoint& checkpoint : checkpoints) health.checkpoints.push_back(checkpoint.status);
  // A rank retires a checkpoint only once all have a later one, so a crash cannot explain this.
  const auto has_start = [](const RankStore& rank) {
    return std::ranges::any_of(rank.shares, [](const Share& one) {
      return one.key && one.key->serial == 0 && one.file.number > 0;
    });
  };
  const bool has_any = std::ranges::any_of(health.checkpoints, &CheckpointStatus::is_checkpoint);
  if (damage.empty() && has_any && !has_writer && std::ranges::none_of(checkpoints, is_complete) &&
      !std::ranges::all_of(ranks, has_start)) {
    health.damage.push_back(
        {"", paths.front(),
         in_quotes(paths.front().native()) + " holds no checkpoint that all of its ranks have"});
  }
  return health;
}

std::optional<CheckpointInfo> Health::newest_whole() const {
  for (auto one = checkpoints.rbegin(); one != checkpoints.rend(); ++one) {
    if (one->is_checkpoint && one->is_whole()) return one->info;
  }
  return std::nullopt;
}

}  // namespace swapline::inspect
