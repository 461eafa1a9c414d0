#include "swapper/store/history.hpp"

#include <fcntl.h>

#include <algorithm>
#include <ctime>
#include <set>
#include <unordered_map>

#include "aio/fail.hpp"
#include "swapline/swap_id.hpp"
#include "swapper/store/drive_set.hpp"
#include "swapper/store/runs.hpp"

namespace swapline::store {
namespace {

struct LocationHash {
  std::size_t operator()(const Location& location) const {
    return location.offset * most_drives + location.drive;
  }
};

std::string describe(const CheckpointId& id) {
  if (const auto* name = std::get_if<std::string>(&id)) return "named " + in_quotes(*name);
  return fmt::format("number {}", std::get<std::uint64_t>(id));
}

bool answers_to(const CheckpointInfo& info, const CheckpointId& id) {
  return id == CheckpointId(info.number) || (!info.name.empty() && id == CheckpointId(info.name));
}

/// Removes a manifest that no reader has pinned, and says whether it is gone.
bool remove_unless_pinned(aio::Engine& engine, const std::filesystem::path& path) {
  if (!file_exists(path)) return true;
  aio::File file(path, O_RDWR);
  if (!file.lock(aio::LockKind::exclusive)) return false;
  remove_file(engine, path);
  return true;
}

}  // namespace

History::History(aio::Engine& engine, Drives& drives, Space& space, bool durable, Retention keep)
    : engine_(engine),
      drives_(drives),
      space_(space),
      durable_(durable),
      keep_(keep),
      background_("swapline-sync", 1) {
  load_all();
  if (!durable_) return;
  // The writer before may have died between a rename or a removal and its sync.
  sync_directory(engine_, drives_.home());
  if (!newest_damage_) retire_doomed();
}

void History::load_all() {
  read_entries();
  if (std::ranges::all_of(entries_, &Entry::doomed)) {
    throw file_error(ErrorCode::missing_file, drives_.home(),
                     "holds a store's data, but its checkpoint manifest is missing");
  }
  const Entry& newest = *std::find_if(entries_.rbegin(), entries_.rend(),
                                      [](const Entry& entry) { return !entry.doomed; });
  for (Entry& entry : entries_) {
    // What only an unsynced manifest names may never have reached the disk.
    if (entry.doomed && !newest.damage &&
        remove_unless_pinned(engine_, drives_.home() / entry.file.name())) {
      entry.extents.clear();
    }
  }
  const std::vector<const Location*> occupied = disjoint_extents();
  newest_damage_ = newest.damage;
  if (newest_damage_) newest_.reset();
  space_.start(occupied);
}

void History::read_entries() {
  std::unordered_map<Location, ExtentRef, LocationHash> shared;
  const AdoptExtent adopt = [&](const Location& location) {
    ExtentRef& extent = shared[location];
    if (!extent) extent = std::make_shared<const Extent>(location, &space_);
    return extent;
  };
  for (const ManifestFile& file : list_manifests(drives_.home())) {
    next_number_ = file.number + 1;
    const bool resumable = file.kind == (durable_ ? ManifestKind::checkpoint : ManifestKind::live);
    Entry& entry = entries_.emplace_back(Entry{file, {.number = file.number}, {}, !resumable});
    const aio::File opened(drives_.home() / file.name(), O_RDONLY);
    if (durable_ && resumable) space_.leave_room_for_manifest(opened.size());
    try {
      Manifest manifest = drives_.read_manifest(opened, adopt);
      if (manifest.info.number != file.number) {
        throw file_error(ErrorCode::corrupt, manifest.file, "has been renamed");
      }
      entry.info = manifest.info;
      entry.extents = manifest.all_extents();
      written_before_ = std::max(written_before_, manifest.lifetime_bytes_written);
      for (const ExtentRef& extent : entry.extents) drives_.require_present(*extent);
      if (resumable) newest_ = std::move(manifest);
    } catch (const Error& error) {
      // An unsynced manifest may be anything after a power cut, and damage may strike a version.
      const bool unreadable = error.code() == ErrorCode::corrupt ||
                              (error.code() == ErrorCode::newer_format &&
                               (!resumable || !ends_in_its_checksum(engine_, opened)));
      if (!unreadable) throw;
      entry.give_up(error);
    }
  }
}

/// Sorted. A manifest that was unreadable for a while, or that a power cut has brought back, may
/// name blocks that have been used again. It must not take the others down with it.
std::vector<const Location*> History::disjoint_extents() {
  while (true) {
    std::vector<const Location*> all;
    for (const Entry& entry : entries_) {
      for (const ExtentRef& extent : entry.extents) all.push_back(extent.get());
    }
    std::ranges::sort(all, {},
                      [](const Location* at) { return std::tuple(at->drive, at->offset, at); });
    all.erase(std::ranges::unique(all).begin(), all.end());
    const auto overlap = std::ranges::adjacent_find(all, [](auto* first, auto* second) {
      return first->drive == second->drive && second->offset < first->end();
    });
    if (overlap == all.end()) return all;
    give_up_older(overlap[0], overlap[1]);
  }
}

void History::give_up_older(const Location* one, const Location* other) {
  const auto claim_on = [this](const Location* extent) {
    std::pair<bool, std::uint64_t> strongest;
    for (const Entry& entry : entries_) {
      if (entry.names(extent)) strongest = std::max(strongest, {!entry.doomed, entry.file.number});
    }
    return strongest;
  };
  const Location* const lost = std::ranges::min(one, other, {}, claim_on);
  const std::string problem =
      fmt::format("is damaged: the blocks at offset {} have been used again", lost->offset);
  for (Entry& entry : entries_) {
    if (entry.names(lost))
      entry.give_up(file_error(ErrorCode::corrupt, drives_.home() / entry.file.name(), problem));
  }
}

bool History::Entry::names(const Location* extent) const {
  return std::ranges::any_of(extents, [&](const ExtentRef& own) { return own.get() == extent; });
}

void History::Entry::give_up(const Error& error) {
  info.damage = error.what();
  damage = std::make_exception_ptr(error);
  extents.clear();
}

History::~History() {
  operations_.drain();
  space_.stop();
  if (failure_ || newest_damage_) return;
  for (Entry& entry : entries_) entry.doomed |= entry.file.kind == ManifestKind::live;
  try {
    retire_doomed();
  } catch (const Error&) {
    return;  // The next writer clears up.
  }
}

Manifest History::take_newest() {
  if (newest_damage_) std::rethrow_exception(newest_damage_);
  return std::exchange(newest_, std::nullopt).value();
}

History::Entry History::stamp(Manifest& manifest, ManifestKind kind) {
  manifest.store_id = drives_.store_id();
  manifest.info.number = next_number_++;
  manifest.info.unix_seconds = std::time(nullptr);
  manifest.lifetime_bytes_written = lifetime_bytes_written();
  manifest.drive_paths = drives_.paths();
  return {{kind, manifest.info.number}, manifest.info, manifest.all_extents()};
}

void History::publish(Manifest manifest) {
  Entry entry = stamp(manifest, ManifestKind::live);
  try {
    publish_file(engine_, drives_.home() / entry.file.name(), encode_manifest(manifest), false);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::no_space) return;  // Readers go on seeing the one before.
    throw;
  }
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    for (Entry& older : entries_) older.doomed |= older.file.kind == ManifestKind::live;
    entries_.push_back(std::move(entry));
  }
  retire_doomed(false);
}

void History::validate(const CheckpointOptions& options) const {
  if (!durable_) {
    fail(ErrorCode::invalid_state, "a scratch store takes no checkpoints; open it as durable");
  }
  if (options.name.size() > SwapId::longest) {
    fail(ErrorCode::invalid_argument, "a checkpoint's name has {} bytes; the limit is {}",
         options.name.size(), SwapId::longest);
  }
  if (options.extra.size() > CheckpointOptions::largest_extra) {
    fail(ErrorCode::invalid_argument, "a checkpoint's extra has {}; the limit is {}",
         format_size(options.extra.size()), format_size(CheckpointOptions::largest_extra));
  }
}

Transfer History::checkpoint(Manifest manifest, const CheckpointOptions& options,
                             std::shared_ptr<aio::Operation> operation) {
  settle();
  manifest.info.name = options.name;
  manifest.extra = options.extra;
  Entry entry = stamp(manifest, ManifestKind::checkpoint);
  std::string bytes = encode_manifest(manifest);
  space_.leave_room_for_manifest(bytes.size());
  return operations_.launch(make_durable(std::move(entry), std::move(bytes)), std::move(operation));
}

void History::publish_durably(const ManifestFile& file, std::string_view bytes) {
  try {
    return publish_file(engine_, drives_.home() / file.name(), bytes, true);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::no_space) throw;
  }
  space_.trim();  // The data files may hold the room that it needs, unused.
  publish_file(engine_, drives_.home() / file.name(), bytes, true);
}

aio::Task History::make_durable(Entry entry, std::string bytes) {
  co_await background_.enter();
  const aio::trace::Span span("make durable", entry.info.name);
  const ManifestFile file = entry.file;
  std::list<Entry> own;
  own.push_back(std::move(entry));
  try {
    for (std::size_t drive = 0; drive < drives_.count(); ++drive)
      sync_file(engine_, drives_.file(drive));
    space_.check_files();
    publish_durably(file, bytes);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::no_space) throw;  // Nothing appeared, so it can be tried again.
    remember_failure();
    // The file may have appeared, so what it names must stay as it is.
    own.front().info.damage = error.what();
    insert(own);
    throw;
  }
  insert(own);
  if (retires_itself_) {
    const std::lock_guard lock(mutex_);
    apply_retention(file.number);
  }
  retire_doomed();
}

void History::retire_before(std::uint64_t checkpoint) {
  settle();
  apply_retention(checkpoint);
  retire_doomed();
}

void History::apply_retention(std::uint64_t newest) {
  unsigned unnamed = 0;
  std::set<std::string_view> names;
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    if (entry->doomed || entry->file.number > newest) continue;
    if (!entry->info.damage.empty()) continue;  // Left for a person to look at.
    if (entry->file.kind == ManifestKind::live || entry->file.number == 0) {
      entry->doomed = true;
    } else if (entry->info.name.empty()) {
      entry->doomed = ++unnamed > keep_.unnamed;
    } else {
      entry->doomed = !names.insert(entry->info.name).second || names.size() > keep_.named;
    }
  }
}

void History::retire_doomed(bool checkpoints_too) {
  std::list<Entry> doomed;
  {
    const std::lock_guard lock(mutex_);
    // Newest first, so that a crash during a rollback leaves an unbroken past.
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const auto current = entry++;
      if (current->doomed && (checkpoints_too || current->file.kind != ManifestKind::checkpoint))
        doomed.splice(doomed.begin(), entries_, current);
    }
  }
  std::list<Entry> removed;
  try {
    bool needs_sync = false;
    for (auto entry = doomed.begin(); entry != doomed.end();) {
      const auto current = entry++;
      const auto path = drives_.home() / current->file.name();
      needs_sync |= current->file.kind == ManifestKind::checkpoint;
      if (remove_unless_pinned(engine_, path)) {
        removed.splice(removed.end(), doomed, current);
      } else if (current->file.kind != ManifestKind::retired) {
        current->file.kind = ManifestKind::retired;
        rename_file(engine_, path, drives_.home() / current->file.name());
      }
    }
    if (needs_sync) sync_directory(engine_, drives_.home());
  } catch (const Error&) {
    remember_failure();
    insert(removed);
    insert(doomed);
    throw;
  }
  insert(doomed);
}

void History::insert(std::list<Entry>& entries) {
  const auto is_older = [](const Entry& one, const Entry& other) {
    return one.file.number < other.file.number;
  };
  entries.sort(is_older);
  const std::lock_guard lock(mutex_);
  entries_.merge(entries, is_older);
}

std::vector<CheckpointInfo> History::checkpoints() {
  settle();
  std::vector<CheckpointInfo> found;
  for (const Entry& entry : entries_) {
    const bool is_listed = entry.file.kind == ManifestKind::checkpoint && entry.file.number > 0;
    if (is_listed) found.push_back(entry.info);
  }
  return found;
}

History::Entry& History::find(const CheckpointId& id) {
  settle();
  const auto found = std::find_if(entries_.rbegin(), entries_.rend(), [&](const Entry& entry) {
    return entry.file.kind == ManifestKind::checkpoint && entry.file.number > 0 &&
           answers_to(entry.info, id);
  });
  if (found == entries_.rend())
    fail(ErrorCode::unknown_id, "there is no checkpoint {}", describe(id));
  return *found;
}

Manifest History::load(const CheckpointId& id) {
  const Entry& entry = find(id);
  if (entry.damage) std::rethrow_exception(entry.damage);
  const aio::File file(drives_.home() / entry.file.name(), O_RDONLY);
  auto next = entry.extents.begin();
  return drives_.read_manifest(file, [&](const Location& location) {
    if (next != entry.extents.end() && **next == location) return *next++;
    throw file_error(ErrorCode::corrupt, file.path(), "has changed since the store was opened");
  });
}

Manifest History::load_whole(const CheckpointId& id) {
  Manifest manifest = load(id);
  require_whole(engine_, drives_, manifest);
  return manifest;
}

void History::require_whole_fallback(const CheckpointId& id) {
  std::vector<CheckpointInfo> readable = checkpoints();
  std::erase_if(readable, [](const CheckpointInfo& info) { return !info.damage.empty(); });
  if (readable.size() < 2 || !answers_to(readable.back(), id)) return;
  load_whole(readable[readable.size() - 2].number);
}

void History::remove(const CheckpointId& id) {
  Entry& entry = find(id);
  const auto whole = [&](const CheckpointInfo& other) {
    return other.number != entry.file.number && other.damage.empty();
  };
  if (std::ranges::none_of(checkpoints(), whole)) {
    fail(ErrorCode::invalid_state,
         "checkpoint {} is the only one; the store cannot open without it", describe(id));
  }
  entry.doomed = true;
  retire_doomed();
}

void History::remove_after(std::uint64_t number) {
  settle();
  for (Entry& entry : entries_) entry.doomed |= entry.file.number > number;
  retire_doomed();
}

void History::settle() {
  operations_.drain();
  rethrow_failure();
}

void History::rethrow_failure() {
  operations_.report_failure();
  if (failed_) std::rethrow_exception(failure_);
}

void History::remember_failure() {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = std::current_exception();
  failed_ = true;
}

std::uint64_t History::lifetime_bytes_written() const {
  return written_before_ + engine_.disk.bytes_moved(Direction::write);
}

}  // namespace swapline::store
