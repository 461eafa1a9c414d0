#include "swapper/store/drives.hpp"

#include <fcntl.h>

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/store/checksum.hpp"
#include "swapper/store/directory.hpp"
#include "swapper/store/drive_set.hpp"

namespace swapline::store {
namespace {

using namespace std::chrono_literals;

void lock_for_writing(aio::File& file, std::chrono::milliseconds patience) {
  if (file.lock(aio::LockKind::exclusive, patience)) return;
  throw file_error(ErrorCode::locked, file.path().parent_path(),
                   "is locked: another writer has this store open");
}

}  // namespace

Drives::Drives(aio::Engine& engine, const std::vector<std::filesystem::path>& directories,
               Access access)
    : engine_(engine) {
  const bool writing = access != Access::read;
  if (access == Access::write)
    identify_drives(engine, directories, access);  // Creates no lock file.
  for (const auto& directory : writing ? directories : std::vector<std::filesystem::path>()) {
    lock_for_writing(locks_.emplace_back(directory / lock_name, O_RDWR | O_CREAT), 1s);
  }
  const DriveSet found = identify_drives(engine, directories, access);
  store_id_ = found.store_id;
  meter_.set_drive_count(found.directories.size());
  for (const auto& directory : found.directories) {
    aio::File file(directory / data_name, (writing ? O_RDWR : O_RDONLY) | O_DIRECT);
    // A killed writer's requests hold this lock until they have landed. They must land before any
    // block that they aim at is used again.
    if (writing) lock_for_writing(file, 60s);
    drives_.push_back(std::make_unique<Drive>(std::move(file)));
  }
  // A ring holds its files for a moment after its process has exited, which fails an unmount.
  // Readers gain little by attaching, and may exit without closing.
  if (!writing) return;
  for (const auto& drive : drives_) engine_.disk.backend().attach(drive->file);
}

Drives::~Drives() {
  for (const auto& drive : drives_) engine_.disk.backend().detach(drive->file);
}

std::vector<std::string> Drives::paths() const {
  std::vector<std::string> paths;
  for (const auto& drive : drives_) paths.push_back(drive->file.path().parent_path());
  return paths;
}

Manifest Drives::read_manifest(const aio::File& manifest, const AdoptExtent& adopt) const {
  Manifest decoded = read_manifest_file(engine_, manifest, adopt);
  if (decoded.store_id != store_id_ || decoded.drive_paths.size() != count()) {
    throw file_error(ErrorCode::corrupt, manifest.path(), "belongs to another store");
  }
  return decoded;
}

aio::Task Drives::transfer(Direction direction, std::size_t drive, std::uint64_t offset,
                           std::span<std::byte> memory, std::size_t optional_tail) {
  const aio::FileRange range{&file(drive), offset, memory.data(), memory.size(), optional_tail};
  meter_.begin(drive);
  try {
    co_await engine_.disk.transfer(direction, range);
  } catch (...) {
    meter_.end(drive, 0);
    throw;
  }
  meter_.end(drive, memory.size());
}

aio::Task Drives::read(ExtentRef extent, std::byte* memory) {
  const std::span blocks(memory, round_up(extent->size));
  co_await transfer(Direction::read, extent->drive, extent->offset, blocks,
                    blocks.size() - extent->size);
  verify(*extent, memory);
}

void Drives::verify(const Location& location, const std::byte* data) const {
  if (checksum_of(data, location.size) == location.checksum) return;
  throw file_error(ErrorCode::corrupt, file(location.drive).path(),
                   fmt::format("is damaged: the {} bytes at offset {} fail their checksum",
                               location.size, location.offset));
}

void Drives::require_present(const Location& location) const {
  const Drive& drive = *drives_[location.drive];
  if (location.end() <= drive.size_at_open || location.end() <= drive.file.size()) return;
  throw file_error(ErrorCode::corrupt, drive.file.path(),
                   fmt::format("is truncated: it ends before byte {}", location.end()));
}

std::size_t Drives::run_size(bool in_place) const {
  std::size_t size = 0;
  for (const auto& drive : drives_) size = std::max(size, engine_.run_size(drive->file, in_place));
  return size;
}

Capability Drives::direct_io() const {
  std::string detail = "O_DIRECT on every drive";
  for (const auto& drive : drives_) {
    const aio::File& file = drive->file;
    const std::string path = in_quotes(file.path().native());
    if (file.route() == aio::Route::workers) {
      return {"direct I/O", false,
              path + " is on tmpfs, so the workers copy its data, without the backend",
              "use a directory on a local NVMe drive"};
    }
    if (!file.is_direct()) {
      return {
          "direct I/O", false,
          fmt::format("the file system of {} has no O_DIRECT for blocks of 4 KiB, so threads pass "
                      "its data through the page cache",
                      path),
          "use a local ext4 or XFS file system, without data=journal, on sectors of at most 4 KiB"};
    }
    if (file.route() == aio::Route::threads)
      detail += fmt::format("; threads serve {}, whose file system may block", path);
  }
  return {"direct I/O", true, detail};
}

}  // namespace swapline::store
