#include "swapper/safetensors/gather.hpp"

#include <algorithm>
#include <mutex>

namespace swapline::safetensors {
namespace {

// These bound a run's plan, however narrow the columns of a split are.
constexpr std::size_t most_pieces = 2048;
constexpr std::size_t most_extents = 64;

constexpr std::uint64_t least_for_a_lane = 256_KiB;
constexpr std::uint64_t worth_a_system_call = 16_KiB;

/// One request: `size` bytes from a block of a shard, to `at` in staging.
struct Extent {
  const Shard* shard;
  std::uint64_t offset;
  std::size_t at;
  std::size_t size = 0;
};

/// Units that go from `offset` in a shard, by way of `at` in staging, to the target's memory.
struct Piece {
  const Source* source;
  std::uint64_t offset;
  std::size_t at;
  std::byte* to;
  std::size_t units;
};

}  // namespace

Source::Source(Located tensor, Selection part, DType to)
    : shard(tensor.shard),
      offset(shard->header.size + tensor.entry->begin),
      converter(tensor.entry->dtype, to),
      selection(std::move(part)),
      dtype(to),
      bytes(bytes_of(to, count_of(selection.shape))) {
  selection.stride = converter.units_in(selection.stride);
  for (Range& range : selection.ranges)
    range = {converter.units_in(range.first), converter.units_in(range.count)};
}

/// A slice's tag counts bytes through all of the targets.
struct Gatherer::Batch {
  std::vector<Target> targets;
  std::vector<std::uint64_t> first_tags;
  Cancelled cancelled;
};

/// What fits into one lease on staging.
struct Gatherer::Run {
  std::vector<Extent> extents;
  std::vector<Piece> pieces;

  std::size_t size() const {
    return extents.empty() ? 0 : extents.back().at + round_up(extents.back().size);
  }

  /// Takes as many of the units as fit, and says how many.
  std::size_t add(const Source& source, Range units, std::byte* to, std::size_t capacity) {
    if (pieces.size() == most_pieces) return 0;
    const std::size_t unit_bytes = source.converter.from_bytes();
    const std::uint64_t offset = source.offset + units.first * unit_bytes;
    const Extent* last = extents.empty() ? nullptr : &extents.back();
    const bool continues = last != nullptr && last->shard == source.shard &&
                           offset >= last->offset &&
                           round_down(offset) <= last->offset + round_up(last->size);
    const Extent extent = continues ? *last : Extent{source.shard, round_down(offset), size()};
    const std::size_t at = extent.at + (offset - extent.offset);
    if (at + unit_bytes > capacity || (!continues && extents.size() == most_extents)) return 0;
    if (!continues) extents.push_back(extent);
    const std::size_t taken = std::min(units.count, (capacity - at) / unit_bytes);
    extents.back().size = std::max(extent.size, at + taken * unit_bytes - extent.at);
    pieces.push_back({&source, offset, at, to, taken});
    return taken;
  }

  bool can_skip_staging() const {
    return pieces.size() * worth_a_system_call <= size() &&
           std::ranges::all_of(pieces, [](const Piece& piece) {
             return piece.source->shard->is_cached && piece.source->converter.only_copies();
           });
  }
};

/// Cuts slices into runs, as the lanes ask for them.
class Gatherer::Planner {
 public:
  Planner(const Batch& batch, std::span<const aio::Slice> slices, std::size_t capacity)
      : batch_(batch), slices_(slices), capacity_(capacity) {}

  /// False once there is nothing left.
  bool plan(Run& run) {
    run.extents.clear();
    run.pieces.clear();
    const std::lock_guard lock(mutex_);
    while (!slices_.empty() && !*batch_.cancelled) {
      const aio::Slice& slice = slices_.front();
      const auto first_tag = std::ranges::upper_bound(batch_.first_tags, slice.tag) - 1;
      const Target& target = batch_.targets[first_tag - batch_.first_tags.begin()];
      const Source& source = *target.source;
      const std::size_t unit_bytes = source.converter.to_bytes();
      while (done_ < slice.size) {
        Range units =
            source.selection.locate((target.first + slice.tag - *first_tag + done_) / unit_bytes);
        units.count = std::min(units.count, (slice.size - done_) / unit_bytes);
        const std::size_t taken = run.add(source, units, slice.memory + done_, capacity_);
        if (taken == 0) return true;
        done_ += taken * unit_bytes;
      }
      slices_ = slices_.subspan(1);
      done_ = 0;
    }
    return !run.pieces.empty();
  }

  void give_up() {
    const std::lock_guard lock(mutex_);
    slices_ = {};
  }

 private:
  const Batch& batch_;
  std::mutex mutex_;
  std::span<const aio::Slice> slices_;
  std::size_t done_ = 0;  // Bytes of the first slice.
  std::size_t capacity_;
};

Transfer Gatherer::start(std::vector<Target> targets, Cancelled cancelled) {
  std::erase_if(targets, [](const Target& target) { return target.size == 0; });
  if (targets.empty()) return {};
  std::ranges::sort(targets, {}, [](const Target& target) {
    return std::tuple(target.source->shard->file.descriptor(), target.source->offset, target.first);
  });
  const auto batch = std::make_shared<Batch>(Batch{std::move(targets), {}, std::move(cancelled)});
  aio::Movement movement{Direction::read};
  std::uint64_t tag = 0;
  for (const Target& target : batch->targets) {
    batch->first_tags.push_back(tag);
    if (target.place.on_host()) {
      movement.add(target.place, {target.memory, target.size, tag});
    } else {
      movement.add_whole(target.place, target.memory, target.size, tag);
    }
    tag += target.size;
  }
  movement.step = [this, batch](std::vector<aio::Slice> slices) {
    return fill(batch, std::move(slices));
  };
  return engine_.start(std::move(movement));
}

aio::Task Gatherer::fill(std::shared_ptr<const Batch> batch, std::vector<aio::Slice> slices) {
  std::uint64_t bytes = 0;
  for (const aio::Slice& slice : slices) bytes += slice.size;
  const std::size_t capacity = std::min<std::size_t>(engine_.run_size(), 2_MiB);
  const std::size_t lanes =
      std::min(engine_.pool.staging_size() / capacity, divide_up(bytes, least_for_a_lane));
  Planner planner(*batch, slices, capacity);
  const auto lane = [&](std::size_t) { return serve(planner); };
  co_await engine_.workers.for_each(lanes, lanes, lane);
}

aio::Task Gatherer::serve(Planner& planner) {
  Run run;
  try {
    while (planner.plan(run)) {
      co_await read(run);
      co_await engine_.workers.give_way();
    }
  } catch (...) {
    planner.give_up();
    throw;
  }
}

aio::Task Gatherer::read(const Run& run) {
  // Copies from the page cache stay on the workers: the one I/O thread would make them in turn.
  if (run.can_skip_staging()) {
    for (const Piece& piece : run.pieces) {
      read_now(piece.source->shard->file, piece.offset, piece.to, piece.units);
      bytes_from_cache_ += piece.units;
    }
    co_return;
  }
  const aio::Lease staging = co_await engine_.pool.stage(run.size());
  for (const Extent& extent : run.extents) {
    if (!extent.shard->is_cached) continue;
    read_now(extent.shard->file, extent.offset, staging.data() + extent.at, extent.size);
    bytes_from_cache_ += extent.size;
  }
  aio::Join join(engine_.workers);
  for (const Extent& extent : run.extents) {
    if (extent.shard->is_cached) continue;
    const std::size_t blocks = round_up(extent.size);
    join.start(engine_.disk.transfer(
        Direction::read, {&extent.shard->file, extent.offset, staging.data() + extent.at, blocks,
                          blocks - extent.size}));
  }
  co_await join;
  const aio::IeeeScope ieee;
  for (const Piece& piece : run.pieces)
    piece.source->converter.run(staging.data() + piece.at, piece.to, piece.units);
}

}  // namespace swapline::safetensors
