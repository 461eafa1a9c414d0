#include "swapper/store/scratch.hpp"

#include <fcntl.h>
#include <sys/utsname.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <optional>

#include "aio/fail.hpp"
#include "swapper/store/directory.hpp"

namespace swapline::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view directory_prefix = "swapline-scratch-";
constexpr std::string_view marker_name = "swapline.scratch";
constexpr std::string_view marker_magic = "swapline-scratch";

/// The name recognises a host after a reboot; the boot ID, from within another container.
struct Host {
  std::string name;
  std::string boot_id;
};

Host this_host() {
  utsname system{};
  ::uname(&system);
  Host host{system.nodename, ""};
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), host.boot_id);
  return host;
}

/// A lock says nothing of a process on another host that shares the file system.
bool is_marked_by_this_host(const fs::path& marker) {
  std::ifstream in(marker);
  std::string magic;
  Host writer;
  std::getline(std::getline(std::getline(in, magic), writer.name), writer.boot_id);
  const Host host = this_host();
  return magic == marker_magic &&
         (writer.name == host.name || (!host.boot_id.empty() && writer.boot_id == host.boot_id));
}

/// Removes Swapline's files, the marker last, and then the directory if that has emptied it.
void remove_scratch(const fs::path& directory, std::optional<aio::File> locked_marker = {}) {
  std::error_code ignored;
  for (const ManifestFile& file : list_manifests(directory)) {
    fs::remove(directory / file.name(), ignored);
  }
  for (const auto name : {data_name, lock_name, draft_name, live_draft_name}) {
    fs::remove(directory / name, ignored);
  }
  locked_marker.reset();  // NFS and FUSE only rename an open file, so the directory would stay.
  fs::remove(directory / marker_name, ignored);
  fs::remove(directory, ignored);
}

void reclaim_abandoned(const fs::path& parent) {
  for (const fs::directory_entry& entry : list_directory(parent)) {
    const fs::path marker = entry.path() / marker_name;
    std::error_code ignored;
    if (!entry.path().filename().native().starts_with(directory_prefix) ||
        entry.is_symlink(ignored) || !is_marked_by_this_host(marker)) {
      continue;
    }
    try {
      aio::File file(marker, O_RDWR);
      if (file.lock(aio::LockKind::exclusive)) remove_scratch(entry.path(), std::move(file));
    } catch (const Error&) {
      continue;  // It is another user's, or its owner has just removed it.
    }
  }
}

aio::File create_marked_directory(const fs::path& parent) {
  aio::File guard(parent, O_RDONLY | O_DIRECTORY);
  // Only reclaiming needs the lock, so a program that holds it for its own ends stops nothing.
  if (guard.lock(aio::LockKind::exclusive, std::chrono::seconds(5))) reclaim_abandoned(parent);

  std::string name = parent / fmt::format("{}XXXXXX", directory_prefix);
  if (::mkdtemp(name.data()) == nullptr) throw system_error(errno, "create a directory in", parent);
  try {
    aio::File marker(fs::path(name) / marker_name, O_RDWR | O_CREAT);
    marker.lock(aio::LockKind::exclusive);  // Before the text that lets others reclaim it.
    const Host host = this_host();
    std::ofstream out(marker.path());
    out << marker_magic << '\n' << host.name << '\n' << host.boot_id << '\n' << std::flush;
    if (!out) throw system_error(errno, "write", marker.path());
    return marker;
  } catch (const Error&) {
    remove_scratch(name);
    throw;
  }
}

}  // namespace

ScratchDirectory::ScratchDirectory(const fs::path& parent)
    : marker_(create_marked_directory(parent)) {}

ScratchDirectory::~ScratchDirectory() {
  try {
    const fs::path directory = path();
    remove_scratch(directory, std::move(marker_));
  } catch (const Error&) {
    return;  // The marker stays, so the next process tries again.
  }
}

}  // namespace swapline::store
