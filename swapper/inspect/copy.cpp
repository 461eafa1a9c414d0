#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "aio/fail.hpp"
#include "swapper/inspect/runs.hpp"
#include "swapper/inspect/source.hpp"
#include "swapper/inspect/survey.hpp"

#include "swapper/store/volume.hpp"

namespace swapline::inspect {
namespace {

namespace fs = std::filesystem;

void require_vacant(const fs::path& out) {
  struct stat own{};
  struct stat parent{};
  if (::stat(out.c_str(), &own) != 0) return;
  if (!S_ISDIR(own.st_mode) || !store::list_directory(out).empty()) {
    throw file_error(ErrorCode::invalid_argument, out,
                     "exists already; a copy goes to a new or an empty directory");
  }
  if (::stat(out.parent_path().c_str(), &parent) == 0 && parent.st_dev != own.st_dev) {
    throw file_error(ErrorCode::invalid_argument, out,
                     "is a mount point, which a copy cannot replace; name a directory within it");
  }
}

/// A hidden directory beside `out`, which becomes `out` or is removed. If a process is killed, the
/// next copy to the same place clears what it left.
class Draft {
 public:
  Draft(aio::Engine& engine, const fs::path& out)
      : engine_(engine),
        out_(out),
        path_(out.parent_path() / fmt::format(".{}.swapline-copy", out.filename().native())) {
    require_vacant(out);
    store::make_directory(engine, out.parent_path(), true);
    store::make_directory(engine, path_, false);
    aio::File& lock = lock_.emplace(path_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
    if (!lock.lock(aio::LockKind::exclusive) || lock.is_deleted())
      throw file_error(ErrorCode::locked, out, "is being copied to by another process");
    require_vacant(out);  // The directory that was locked may have become `out` meanwhile.
    clear();
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  ~Draft() {
    if (is_published_) return;
    try {
      clear();
      std::error_code stays;
      fs::remove(path_, stays);
    } catch (const Error&) {
      return;  // The next copy tries again.
    }
  }

  const fs::path& path() const { return path_; }

  void publish() {
    store::rename_file(engine_, path_, out_);
    is_published_ = true;
    store::sync_directory(engine_, out_.parent_path());
  }

 private:
  void clear() {
    for (const fs::directory_entry& entry : store::list_directory(path_)) {
      std::error_code error;
      fs::remove_all(entry.path(), error);
      if (error) throw system_error(error.value(), "remove", entry.path());
    }
  }

  aio::Engine& engine_;
  fs::path out_;
  fs::path path_;
  std::optional<aio::File> lock_;
  bool is_published_ = false;
};

/// One rank's share, on its way into a new store of one drive, without the gaps between extents.
class ShareCopy {
 public:
  ShareCopy(aio::Engine& engine, const Share& share, const fs::path& directory,
            std::vector<Run>& runs)
      : engine_(engine),
        share_(share),
        drives_(engine, {directory}, store::Access::create),
        extents_(share.extents) {
    put_in_order(extents_);
    const std::size_t first_run = runs.size();
    add_runs(runs, *share.drives, extents_, engine.run_size());
    std::uint64_t end = block_bytes;
    for (const Run& run : std::span(runs).subspan(first_run)) {
      for (const store::Location& extent : run.extents) {
        offsets_.push_back(extent.offset % block_bytes == 0 ? round_up(end) : end);
        end = offsets_.back() + extent.size;
      }
      end = round_up(end);
    }
    const int error = engine.disk.backend().reserve(drives_.file(0), 0, end);
    if (error != 0 && error != EOPNOTSUPP)
      throw system_error(error, fmt::format("reserve {} in", format_size(end)), directory);
  }

  aio::Task copy(const Run& run, std::byte* memory) {
    co_await run.read(memory);
    const std::uint64_t start = offset_of(run.extents.front());
    std::uint64_t used = 0;
    for (const store::Location& extent : run.extents) {
      const std::byte* const from = memory + (extent.offset - run.start());
      run.drives->verify(extent, from);
      const std::uint64_t at = offset_of(extent) - start;
      std::memset(memory + used, 0, at - used);
      if (memory + at != from) std::memmove(memory + at, from, extent.size);
      used = at + extent.size;
    }
    const std::span blocks(memory, round_up(used));
    std::ranges::fill(blocks.subspan(used), std::byte{0});
    co_await drives_.transfer(Direction::write, 0, start, blocks);
  }

  /// Makes the store durable. `home` is where it will be.
  void finish(const fs::path& home) {
    store::Manifest manifest = share_.drives->read_manifest(share_.pin, [this](store::Location at) {
      const auto found =
          std::ranges::lower_bound(extents_, store::order_of(at), {}, store::order_of);
      if (found == extents_.end() || *found != at)
        throw file_error(ErrorCode::corrupt, share_.pin.path(), "has changed during the copy");
      return store::unowned_extent({0, at.size, offset_of(*found), at.checksum});
    });
    manifest.store_id = drives_.store_id();
    manifest.drive_paths = {home};
    manifest.lifetime_bytes_written = drives_.file(0).size();
    store::sync_file(engine_, drives_.file(0));
    const store::ManifestFile empty{store::ManifestKind::checkpoint, 0};
    store::remove_file(engine_, drives_.home() / empty.name());
    store::publish_file(engine_, drives_.home() / share_.file.name(),
                        store::encode_manifest(manifest), true);
  }

 private:
  std::uint64_t offset_of(const store::Location& own) const {
    return offsets_[&own - extents_.data()];
  }

  aio::Engine& engine_;
  const Share& share_;
  store::Drives drives_;
  std::vector<store::Location> extents_;
  std::vector<std::uint64_t> offsets_;  // Of each in the new file.
};

void copy_shares(aio::Engine& engine, const Checkpoint& checkpoint, const fs::path& out,
                 const Settings& settings) {
  Draft draft(engine, out);
  const auto home_of = [&](const fs::path& job, unsigned rank) {
    return checkpoint.shares.size() == 1 ? job : job / optimizer::rank_directory(rank);
  };
  std::vector<Run> runs;
  std::map<const store::Drives*, ShareCopy> copies;
  for (unsigned rank = 0; rank < checkpoint.shares.size(); ++rank) {
    const Share& share = *checkpoint.shares[rank];
    store::make_directory(engine, home_of(draft.path(), rank), true);
    copies.try_emplace(share.drives, engine, share, home_of(draft.path(), rank), runs);
  }
  for_each_run(engine, runs, settings, [&](const Run& run, std::byte* memory) {
    return copies.at(run.drives).copy(run, memory);
  });
  for (unsigned rank = 0; rank < checkpoint.shares.size(); ++rank)
    copies.at(checkpoint.shares[rank]->drives).finish(home_of(out, rank));
  copies.clear();
  draft.publish();
}

}  // namespace

CheckpointStatus copy_checkpoint(const Target& target, const fs::path& out,
                                 const Settings& settings) {
  check_memory(settings);
  if (out.empty()) fail(ErrorCode::invalid_argument, "the path to copy to is empty");
  aio::Engine engine(settings.memory, settings.memory, settings.io);
  Survey survey(engine, target.paths, false);
  Checkpoint& chosen = target.checkpoint ? survey.find(*target.checkpoint) : survey.newest();
  survey.require_whole(chosen);
  try {
    copy_shares(engine, chosen, store::checked_paths({out}).front(), settings);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::corrupt) throw;
    const std::array only = {&chosen};
    survey.verify(only, settings);  // To name the ID.
    survey.require_whole(chosen);
    throw;
  }
  return chosen.status;
}

}  // namespace swapline::inspect
