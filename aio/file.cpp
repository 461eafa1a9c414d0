#include "aio/file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <cerrno>
#include <optional>
#include <thread>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "aio/fork.hpp"
#include "swapline/units.hpp"

namespace swapline::aio {
namespace {

struct stat status_of(const File& file) {
  struct stat status{};
  if (::fstat(file.descriptor(), &status) != 0) throw system_error(errno, "examine", file.path());
  return status;
}

/// Null if the kernel does not say.
std::optional<bool> takes_direct_blocks([[maybe_unused]] int descriptor) {
#ifdef STATX_DIOALIGN
  struct statx facts{};
  if (::statx(descriptor, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_DIOALIGN, &facts) == 0 &&
      (facts.stx_mask & STATX_DIOALIGN) != 0) {
    return facts.stx_dio_offset_align != 0 && facts.stx_dio_offset_align <= block_bytes;
  }
#endif
  return std::nullopt;
}

}  // namespace

File::File(std::filesystem::path path, int flags) : path_(std::move(path)) {
  constexpr mode_t mode = 0666;
  descriptor_ = static_cast<int>(
      TEMP_FAILURE_RETRY(::open(path_.c_str(), (flags & ~O_DIRECT) | O_CLOEXEC, mode)));
  if (descriptor_ < 0) throw system_error(errno, "open", path_);
  if (struct stat status{}; ::fstat(descriptor_, &status) == 0) device_ = status.st_dev;
  // Afterwards, because an open that rejects O_DIRECT has already created the file.
  if ((flags & O_DIRECT) != 0) go_direct();
  // Only files in memory have seals. Unlike fstatfs, asking costs no trip to an NFS server.
  if (::fcntl(descriptor_, F_GET_SEALS) >= 0) route_ = Route::workers;
}

/// That a file system accepts O_DIRECT says little. With data=journal, ext4 goes on caching; on a
/// drive with large sectors, requests fail; and FUSE may finish each request as it is submitted.
void File::go_direct() {
  const bool on_drive = major(device_) != 0;
  const bool queues = takes_direct_blocks(descriptor_).value_or(on_drive);
  direct_ = (queues || !on_drive) && ::fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  route_ = direct_ && queues ? Route::queue : Route::threads;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      device_(other.device_),
      direct_(other.direct_),
      route_(other.route_),
      locked_(std::exchange(other.locked_, false)) {}

File::~File() {
  if (locked_) {
    // Closing is not enough: a child forked a moment ago may not have closed its copy yet.
    ::flock(descriptor_, LOCK_UN);
    keep_in_children(descriptor_);
  }
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::uint64_t File::size() const { return status_of(*this).st_size; }

bool File::is_deleted() const { return status_of(*this).st_nlink == 0; }

std::filesystem::space_info File::room() const {
  struct statvfs facts{};
  if (::fstatvfs(descriptor_, &facts) != 0) return {};
  std::filesystem::space_info room{facts.f_blocks * facts.f_frsize, facts.f_bfree * facts.f_frsize,
                                   facts.f_bavail * facts.f_frsize};
  // Root may use the reserved blocks, except for the 16 MiB or less that ext4 keeps for itself.
  if (::geteuid() == 0 && room.free > room.available + 16_MiB) room.available = room.free - 16_MiB;
  return room;
}

bool File::lock(LockKind kind, std::chrono::milliseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (::flock(descriptor_, (kind == LockKind::shared ? LOCK_SH : LOCK_EX) | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) throw system_error(errno, "lock", path_);
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (!std::exchange(locked_, true)) close_in_children(descriptor_);
  return true;
}

}  // namespace swapline::aio
