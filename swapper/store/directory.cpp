#include "swapper/store/directory.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "aio/fail.hpp"

namespace swapline::store {

namespace fs = std::filesystem;

namespace {

/// Whether this user could have made `directory`, and can sync its name. A mount point is older.
bool may_be_unsynced(const fs::path& directory) {
  struct stat own{};
  struct stat parent{};
  const fs::path above = directory.parent_path();
  return ::stat(directory.c_str(), &own) == 0 && ::stat(above.c_str(), &parent) == 0 &&
         own.st_dev == parent.st_dev && own.st_ino != parent.st_ino &&
         ::access(above.c_str(), R_OK | W_OK) == 0;
}

}  // namespace

std::string ManifestFile::name() const {
  static constexpr std::array<std::string_view, 3> prefixes = {"checkpoint", "live", "retired"};
  return fmt::format("{}-{:08}.manifest", prefixes.at(static_cast<std::size_t>(kind)), number);
}

std::vector<fs::directory_entry> list_directory(const fs::path& directory) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator next(directory, error); next != end(next); next.increment(error)) {
    entries.push_back(*next);
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw system_error(error.value(), "list", directory);
  }
  return entries;
}

std::vector<ManifestFile> list_manifests(const fs::path& directory) {
  std::vector<ManifestFile> found;
  for (const fs::directory_entry& entry : list_directory(directory)) {
    const std::string name = entry.path().filename();
    std::uint64_t number = 0;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), number);
    for (const auto kind : {ManifestKind::checkpoint, ManifestKind::live, ManifestKind::retired}) {
      if (const ManifestFile file{kind, number}; file.name() == name) found.push_back(file);
    }
  }
  std::ranges::sort(found, {}, &ManifestFile::number);
  return found;
}

bool file_exists(const fs::path& path) {
  std::error_code error;
  const bool exists = fs::exists(path, error);
  if (error) throw system_error(error.value(), "examine", path);
  return exists;
}

void make_directory(aio::Engine& engine, const fs::path& path, bool durable) {
  fs::path prefix;
  std::error_code error;
  for (const fs::path& part : path) {
    prefix /= part;
    if (!fs::is_directory(prefix, error)) fs::create_directory(prefix, error);
    if (error) throw system_error(error.value(), "create the directory", prefix);
  }
  if (!durable || file_exists(path / data_name)) return;
  // Whoever made them, here or before, may not have synced them.
  fs::path child = fs::canonical(path, error);
  if (error) throw system_error(error.value(), "resolve", path);
  for (; may_be_unsynced(child); child = child.parent_path())
    sync_directory(engine, child.parent_path());
}

void sync_file(aio::Engine& engine, const aio::File& file) {
  const aio::trace::Span span("sync", file.path().native());
  const int error = engine.disk.backend().sync(file);
  if (error == 0) return;
  // Never `no_space`: what a failed sync leaves behind is unknown, so it cannot be retried.
  const Error cause = system_error(error, "sync", file.path());
  throw Error(ErrorCode::io, cause.what(), {.system_errno = error, .file = file.path()});
}

void sync_directory(aio::Engine& engine, const fs::path& directory) {
  sync_file(engine, aio::File(directory, O_RDONLY | O_DIRECTORY));
}

void rename_file(aio::Engine& engine, const fs::path& from, const fs::path& to) {
  if (const int error = engine.disk.backend().rename(from, to))
    throw system_error(error, "create", to);
}

void remove_file(aio::Engine& engine, const fs::path& path) {
  const int error = engine.disk.backend().remove(path);
  if (error != 0 && error != ENOENT) throw system_error(error, "remove", path);
}

bool is_being_removed(const std::vector<fs::path>& directories) {
  return std::ranges::any_of(
      directories, [](const fs::path& directory) { return file_exists(directory / removal_name); });
}

void remove_store(aio::Engine& engine, std::vector<fs::path> directories) {
  std::erase_if(directories, std::not_fn(file_exists));
  if (directories.empty()) return;
  publish_file(engine, directories.front() / removal_name, "Swapline is removing this store.\n",
               true);
  for (const fs::path& directory : directories) {
    for (const ManifestFile& file : list_manifests(directory))
      remove_file(engine, directory / file.name());
    for (const std::string_view name : {draft_name, live_draft_name, data_name, lock_name})
      remove_file(engine, directory / name);
    sync_directory(engine, directory);
  }
  for (const fs::path& directory : directories) {
    remove_file(engine, directory / removal_name);
    sync_directory(engine, directory);
    std::error_code stays;
    fs::remove(directory, stays);
  }
}

std::string read_start(aio::Engine& engine, const aio::File& file, std::uint64_t size) {
  std::string bytes(size, '\0');
  aio::run_blocking(engine.disk.transfer(
      Direction::read, {&file, 0, reinterpret_cast<std::byte*>(bytes.data()), bytes.size()}));
  return bytes;
}

void publish_file(aio::Engine& engine, const fs::path& path, std::string_view bytes, bool durable) {
  const aio::trace::Span span("publish", path.native(), bytes.size());
  // Two names, as a step may publish while a checkpoint is being written.
  const fs::path draft = path.parent_path() / (durable ? draft_name : live_draft_name);
  try {
    // A new file, not a truncated one: a dead writer's last request may still reach the old one.
    remove_file(engine, draft);
    const aio::File file(draft, O_WRONLY | O_CREAT | O_EXCL);
    aio::run_blocking(engine.disk.transfer(Direction::write,
                                           {&file, 0, aio::as_source(bytes.data()), bytes.size()}));
    if (durable) sync_file(engine, file);
    rename_file(engine, draft, path);
  } catch (const Error&) {
    engine.disk.backend().remove(draft);
    throw;
  }
  if (durable) sync_directory(engine, path.parent_path());
}

}  // namespace swapline::store
