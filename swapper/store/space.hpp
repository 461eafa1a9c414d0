#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <vector>

#include "aio/free_ranges.hpp"
#include "swapper/store/drives.hpp"
#include "swapper/store/placement.hpp"

namespace swapline::store {

/// Free blocks set aside for one write. What is not turned into extents is given back.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Reservation&& other) noexcept { *this = std::move(other); }
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { release(); }

  explicit operator bool() const { return space_ != nullptr; }
  std::size_t drive() const { return drive_; }
  std::uint64_t offset() const { return offset_; }
  std::uint64_t size() const { return size_; }

  /// Once the write is done: makes an extent of `size` bytes at `at`, past any made before.
  ExtentRef keep(std::uint64_t at, std::uint64_t size, std::uint64_t checksum);
  void release();

 private:
  friend class Space;

  Space* space_ = nullptr;
  std::uint32_t drive_ = 0;
  std::uint64_t offset_ = 0;
  std::uint64_t size_ = 0;
  std::uint64_t settled_ = 0;  // Bytes from the start that have been kept or given back.
};

/// Hands out the blocks that no extent occupies, and grows the data files. Nothing about it is
/// saved: it is rebuilt from the manifests. Thread-safe.
class Space {
 public:
  Space(aio::Engine& engine, Drives& drives);

  /// Starts to allocate around `occupied`, which is sorted, disjoint and within the files. Until
  /// then, extents that die give nothing back.
  void start(const std::vector<const Location*>& occupied);
  /// Spares a closing store the work of taking back every extent.
  void stop() { tracking_ = false; }

  /// Reserves `size` bytes on the drive whose turn it is, or on another if that one is full. Rather
  /// than grow a file that is full of holes, it may give as little as `least`. `backlog` is how
  /// much more the caller is about to ask for.
  Reservation reserve(std::uint64_t size, std::uint64_t least, std::uint64_t backlog);
  Reservation reserve(std::uint64_t size) { return reserve(size, size, 0); }

  /// Writes `size` bytes of aligned memory, padded to a block with zeros, as one extent.
  aio::Task write(Reservation place, std::byte* memory, std::size_t size, ExtentRef& extent);

  /// From now on, data leaves room on the first drive for a manifest like the last, which had
  /// `bytes`, and for what has been written since.
  void leave_room_for_manifest(std::uint64_t bytes);

  /// Returns the free ends of the files to the file system.
  void trim();

  /// Throws if a data file has been deleted or cut short behind the store's back.
  void check_files() const;

  std::uint64_t file_bytes() const;
  std::uint64_t free_bytes() const;

 private:
  friend class Extent;
  friend class Reservation;

  struct DriveSpace {
    aio::FreeRanges free;
    std::uint64_t size = 0;
    // Failing to grow is slow, so this much or more is not asked for again at once.
    std::uint64_t refused = 0;
    std::chrono::steady_clock::time_point refusal_expires{};
  };

  struct Demand {
    std::uint64_t size;
    std::uint64_t least;
    std::uint64_t backlog;
    bool is_last_try;  // No drive has room to spare.
  };

  Reservation reserve_on(std::size_t drive, const Demand& demand);
  bool leaves_room(std::uint64_t growth, bool is_last_try) const;
  bool grow(std::size_t drive, std::uint64_t bytes, bool is_last_try);
  void check_file(std::size_t drive) const;
  void give_back(std::size_t drive, std::uint64_t offset, std::uint64_t size,
                 std::uint64_t no_longer_pending = 0);

  aio::Backend& backend_;
  Drives& drives_;
  std::atomic<bool> tracking_ = false;
  mutable std::mutex mutex_;
  std::vector<DriveSpace> spaces_;
  Placement placement_;
  std::optional<std::uint64_t> last_manifest_bytes_;  // None in a scratch store.
  std::atomic<std::int64_t> extents_gained_ = 0;      // Since that manifest.
};

}  // namespace swapline::store
