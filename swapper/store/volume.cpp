#include "swapper/store/volume.hpp"

#include <algorithm>

#include "aio/fail.hpp"

namespace swapline::store {
namespace {

namespace fs = std::filesystem;

Access access_for(const StoreOptions& options, bool may_create) {
  if (!options.durable) return Access::scratch;
  return may_create ? Access::create : Access::write;
}

}  // namespace

std::vector<fs::path> checked_paths(const std::vector<fs::path>& paths) {
  if (paths.empty() || paths.size() > most_drives) {
    fail(ErrorCode::invalid_argument, "a store needs from 1 to {} paths, not {}", most_drives,
         paths.size());
  }
  std::vector<fs::path> resolved;
  for (const fs::path& path : paths) {
    if (path.empty()) fail(ErrorCode::invalid_argument, "a store's path cannot be empty");
    if (*path.begin() == "~") {
      throw file_error(ErrorCode::invalid_argument, path,
                       "begins with a ~ that no shell has expanded; write the full path");
    }
    std::error_code error;
    fs::path full = fs::weakly_canonical(fs::absolute(path, error) / "", error);
    if (error) throw system_error(error.value(), "resolve", path);
    if (!full.has_filename()) full = full.parent_path();
    if (std::ranges::contains(resolved, full)) {
      throw file_error(ErrorCode::invalid_argument, path, "is listed twice");
    }
    resolved.push_back(std::move(full));
  }
  return resolved;
}

Volume::Volume(const StoreOptions& options, std::uint64_t staging_per_drive, bool may_create)
    : engine(options.memory,
             std::min(options.memory / 2,
                      staging_per_drive * std::max<std::size_t>(options.paths.size(), 1)),
             options.io),
      drives(engine, prepare_directories(options, may_create), access_for(options, may_create)),
      space(engine, drives),
      history(engine, drives, space, options.durable, options.keep) {}

std::vector<fs::path> Volume::prepare_directories(const StoreOptions& options, bool may_create) {
  if (options.keep.unnamed == 0 || options.keep.named == 0) {
    fail(ErrorCode::invalid_argument, "keep.unnamed and keep.named must be at least 1");
  }
  std::vector<fs::path> directories = checked_paths(options.paths);
  if (options.durable && may_create && is_being_removed(directories))
    remove_store(engine, directories);
  for (fs::path& directory : directories) {
    if (may_create) make_directory(engine, directory, options.durable);
    if (!options.durable) directory = scratch_.emplace_back(directory).path();
  }
  return directories;
}

Stats Volume::stats() const {
  const std::uint64_t reserved = space.file_bytes();
  return {.bytes_read = engine.disk.bytes_moved(Direction::read),
          .bytes_written = engine.disk.bytes_moved(Direction::write),
          .lifetime_bytes_written = history.lifetime_bytes_written(),
          .memory_in_use = engine.pool.in_use(),
          .memory_budget = engine.pool.memory().size(),
          .disk_in_use = reserved - std::min(reserved, space.free_bytes()),
          .disk_reserved = reserved};
}

IoReport Volume::report() {
  IoReport report = engine.report();
  report.capabilities.push_back(drives.direct_io());
  return report;
}

}  // namespace swapline::store
