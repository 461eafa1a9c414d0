#include "swapper/store/space.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "aio/fail.hpp"
#include "swapper/store/checksum.hpp"

namespace swapline::store {
namespace {

// An extent's place in a manifest, with the ID and the shape of a tensor that has no other.
constexpr std::uint64_t manifest_bytes_per_extent = 96;

}  // namespace

Extent::~Extent() {
  if (owner_ == nullptr) return;
  // One that dies with an old checkpoint makes the next manifest no smaller.
  if (--owner_->extents_gained_ < 0) ++owner_->extents_gained_;
  owner_->give_back(drive, offset, size);
}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  release();
  space_ = std::exchange(other.space_, nullptr);
  drive_ = other.drive_;
  offset_ = other.offset_;
  size_ = other.size_;
  settled_ = other.settled_;
  return *this;
}

ExtentRef Reservation::keep(std::uint64_t at, std::uint64_t size, std::uint64_t checksum) {
  const Location location{drive_, static_cast<std::uint32_t>(size), offset_ + at, checksum};
  if (at > settled_) space_->give_back(drive_, offset_ + settled_, at - settled_);
  settled_ = at + size;
  ++space_->extents_gained_;
  return std::make_shared<const Extent>(location, space_);
}

void Reservation::release() {
  if (space_ == nullptr) return;
  std::exchange(space_, nullptr)->give_back(drive_, offset_ + settled_, size_ - settled_, size_);
}

Space::Space(aio::Engine& engine, Drives& drives)
    : backend_(engine.disk.backend()),
      drives_(drives),
      spaces_(drives.count()),
      placement_(drives.count()) {}

void Space::start(const std::vector<const Location*>& occupied) {
  std::vector<std::uint64_t> ends(spaces_.size(), block_bytes);
  for (const Location* location : occupied) {
    std::uint64_t& end = ends[location->drive];
    spaces_[location->drive].free.give(end, location->offset - end);
    end = location->end();
  }
  for (std::size_t drive = 0; drive < spaces_.size(); ++drive) {
    DriveSpace& space = spaces_[drive];
    space.size = drives_.file(drive).size();
    space.free.give(ends[drive], space.size - ends[drive]);
  }
  tracking_ = true;
}

Reservation Space::reserve(std::uint64_t size, std::uint64_t least, std::uint64_t backlog) {
  const std::lock_guard lock(mutex_);
  const std::vector<double> shares = drives_.shares();
  const std::vector<std::size_t> ranked = placement_.rank(shares, size, backlog);
  for (const bool is_last_try : {false, true}) {
    for (const std::size_t drive : ranked) {
      Reservation found = reserve_on(
          drive, {round_up(size), round_up(least), backlog / spaces_.size(), is_last_try});
      if (!found) continue;
      placement_.begin(shares, drive, found.size());
      return found;
    }
  }
  throw system_error(ENOSPC, fmt::format("add {} to", format_size(round_up(size) + backlog)),
                     drives_.file(ranked.front()).path());
}

Reservation Space::reserve_on(std::size_t drive, const Demand& demand) {
  auto [size, least, backlog, is_last_try] = demand;
  DriveSpace& space = spaces_[drive];
  const bool full_of_holes = space.free.total() > space.size / 4 && space.free.largest() >= least;
  if (space.free.largest() < size && !full_of_holes) {
    // Growing stalls the file's direct I/O, so it is done in few, large steps where there is room.
    const std::uint64_t unmet = backlog - std::min(backlog, space.free.total());
    const std::uint64_t ample =
        std::max(size + unmet, std::min<std::uint64_t>(space.size / 8, 1_GiB));
    if (!grow(drive, round_up(ample), is_last_try)) grow(drive, size, is_last_try);
  }
  size = std::min(size, space.free.largest());
  Reservation reservation;
  if (size < least) return reservation;
  reservation.space_ = this;
  reservation.drive_ = drive;
  reservation.offset_ = space.free.take(size).value_or(0);
  reservation.size_ = size;
  return reservation;
}

void Space::leave_room_for_manifest(std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  last_manifest_bytes_ = bytes;
  extents_gained_ = 0;
}

/// Manifests live on the first drive. If data took all of it, no checkpoint could be written.
bool Space::leaves_room(std::uint64_t growth, bool is_last_try) const {
  if (!last_manifest_bytes_) return true;
  const std::filesystem::space_info room = drives_.file(0).room();
  const std::uint64_t next_manifest =
      *last_manifest_bytes_ + 64_KiB +
      std::max<std::int64_t>(extents_gained_, 0) * manifest_bytes_per_extent;
  // For kept checkpoints and larger extras, as long as the data has somewhere else to go.
  const std::uint64_t spare = is_last_try ? 0 : std::min<std::uint64_t>(room.capacity / 16, 1_GiB);
  return room.capacity == 0 || room.available >= growth + next_manifest + spare;
}

/// Returns false if there is no room, and throws on any other failure.
bool Space::grow(std::size_t drive, std::uint64_t bytes, bool is_last_try) {
  DriveSpace& space = spaces_[drive];
  const auto now = std::chrono::steady_clock::now();
  if (!is_last_try && bytes >= space.refused && now < space.refusal_expires) return false;
  if (drive == 0 && !leaves_room(bytes, is_last_try)) return false;
  const aio::trace::Span span("grow", drives_.file(drive).path().native(), bytes);
  check_file(drive);  // Growing would hide a truncation.
  const aio::File& file = drives_.file(drive);
  const std::uint64_t size = round_up(space.size) + bytes;
  int error = backend_.reserve(file, space.size, size - space.size);
  if (error == EOPNOTSUPP) error = backend_.truncate(file, size);
  if (error == 0) {
    space.free.give(space.size, size - space.size);
    space.size = size;
    return true;
  }
  backend_.truncate(file, space.size);  // A failed attempt keeps what it got, filling the disk.
  const Error cause = system_error(error, "grow", file.path());
  if (cause.code() != ErrorCode::no_space) throw Error(cause);
  space.refused = bytes;
  space.refusal_expires = now + std::chrono::seconds(1);
  return false;
}

aio::Task Space::write(Reservation place, std::byte* memory, std::size_t size, ExtentRef& extent) {
  const std::span blocks(memory, round_up(size));
  std::ranges::fill(blocks.subspan(size), std::byte{0});
  const std::uint64_t checksum = checksum_of(memory, size);
  co_await drives_.transfer(Direction::write, place.drive(), place.offset(), blocks);
  extent = place.keep(0, size, checksum);
  place.release();
}

void Space::trim() {
  const std::lock_guard lock(mutex_);
  for (std::size_t drive = 0; drive < spaces_.size(); ++drive) {
    DriveSpace& space = spaces_[drive];
    const aio::File& file = drives_.file(drive);
    if (space.size % block_bytes != 0 || file.size() < space.size) continue;
    space.size = space.free.take_tail(space.size);
    backend_.truncate(file, space.size);  // If this fails, the file is merely longer than needed.
  }
}

void Space::check_files() const {
  const std::lock_guard lock(mutex_);
  for (std::size_t drive = 0; drive < spaces_.size(); ++drive) check_file(drive);
}

void Space::check_file(std::size_t drive) const {
  const aio::File& file = drives_.file(drive);
  if (file.is_deleted()) {
    throw file_error(ErrorCode::missing_file, file.path(), "was deleted while the store was open");
  }
  if (file.size() < spaces_[drive].size) {
    throw file_error(ErrorCode::corrupt, file.path(), "was truncated while the store was open");
  }
}

std::uint64_t Space::file_bytes() const {
  const std::lock_guard lock(mutex_);
  std::uint64_t total = 0;
  for (const DriveSpace& space : spaces_) total += space.size;
  return total;
}

std::uint64_t Space::free_bytes() const {
  const std::lock_guard lock(mutex_);
  std::uint64_t total = 0;
  for (const DriveSpace& space : spaces_) total += space.free.total();
  return total;
}

void Space::give_back(std::size_t drive, std::uint64_t offset, std::uint64_t size,
                      std::uint64_t no_longer_pending) {
  if (!tracking_) return;
  const std::lock_guard lock(mutex_);
  spaces_[drive].free.give(offset, size);
  placement_.end(drive, no_longer_pending);
}

}  // namespace swapline::store
