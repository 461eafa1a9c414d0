#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "aio/device/devices.hpp"
#include "aio/disk_queue.hpp"
#include "aio/operations.hpp"
#include "aio/pool.hpp"
#include "aio/trace.hpp"

namespace swapline::aio {

/// Memory to be moved, wherever it lives, and what to do with it once it is on the host.
struct Movement {
  struct Portion {
    Place place;
    std::vector<Slice> slices;
  };

  Direction direction;
  std::vector<Portion> portions{};
  HostStep step{};
  std::function<void(bool succeeded)> finish{};  // Optional; runs before anyone is told.

  /// A slice on a GPU has at most `largest_slice` bytes.
  void add(Place place, Slice slice);
  /// Cuts memory into such slices, each tagged with `tag` plus its offset.
  void add_whole(Place place, const void* data, std::size_t size, std::size_t tag);
};

/// The threads, the pool, the disk queue and the GPUs of one object. Thread-safe. Its owner drains
/// `operations` before destroying anything that they use.
class Engine {
 public:
  /// `staging` is the part of `memory` that is kept for transfers in flight.
  Engine(std::uint64_t memory, std::uint64_t staging, const IoOptions& options);

  /// Checks memory that will be part of a `Movement`, and readies its GPU. Changes no data.
  void admit(Place place, const void* data, std::size_t size);
  Transfer start(Movement movement,
                 const std::shared_ptr<Operation>& operation = std::make_shared<Operation>());

  /// Like `Pool::hold`, but first has caches give way. Call it from an application's thread.
  Lease hold_making_room(std::size_t size);
  /// `evict` is given the size wanted. Evictors are tried in the order in which they were added.
  void add_evictor(std::function<void(std::size_t)> evict);

  /// Whether direct I/O can use this memory itself, rather than a copy in staging. The caller's
  /// memory never qualifies: pinning its small pages for each request costs as much as the copy,
  /// and a fork during the request could corrupt it.
  bool reaches_directly(const std::byte* data, std::size_t size) const;

  /// Bytes to move in one request: large, but so that several fit into staging.
  std::size_t run_size() const;
  /// The same for one file, from staging or `in_place`.
  std::size_t run_size(const File& file, bool in_place = false) const;

  IoReport report();

  const HomeProcess home;
  const trace::Session tracing;
  Workers workers;
  Pool pool;
  DiskQueue disk;
  Devices devices;
  Operations operations;

 private:
  Task run(Movement movement, std::shared_ptr<Operation> operation);

  std::vector<std::function<void(std::size_t)>> evictors_;
};

/// memcpy, on all workers if it is large.
Task copy_in_parallel(Workers& workers, std::vector<Copy> copies);

}  // namespace swapline::aio
