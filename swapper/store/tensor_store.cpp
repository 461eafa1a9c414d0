#include "swapper/store/tensor_store.hpp"

#include <algorithm>
#include <cstring>

#include "aio/fail.hpp"
#include "swapper/store/loss.hpp"

namespace swapline::store {
namespace {

static_assert(piece_bytes <= aio::largest_slice);

// Rewriting part of a piece takes a piece of heap, as it cannot hold staging and wait for more.
constexpr std::size_t most_patches = 4;

/// Where a slice lies: in which item of a batch, and at which byte of its tensor.
struct Origin {
  std::size_t item;
  std::uint64_t offset;
};

/// Adds the memory of `view`, which stands for a tensor's bytes from `origin`, a piece at a time.
void add_slices(aio::Movement& movement, std::vector<Origin>& origins, Origin origin,
                const void* data, std::uint64_t bytes, Place place) {
  for (std::uint64_t done = 0; done < bytes;) {
    const std::uint64_t offset = origin.offset + done;
    const std::uint64_t size = std::min(bytes - done, piece_bytes - offset % piece_bytes);
    movement.add(place, {aio::as_source(data) + done, size, origins.size()});
    origins.push_back({origin.item, offset});
    done += size;
  }
}

void require_whole(const TensorRecord& stored, const TensorView& out) {
  const bool flattened = out.shape.size() == 1 && out.shape[0] == count_of(stored.shape);
  if (out.dtype == stored.dtype && (out.shape == stored.shape || flattened)) return;
  fail(ErrorCode::invalid_argument, "it is {}, but the destination is {}",
       describe(stored.dtype, stored.shape), describe(out.dtype, out.shape));
}

}  // namespace

std::uint64_t checked_range(DType stored, std::uint64_t total, DType given, std::uint64_t first,
                            std::uint64_t count) {
  if (given != stored) {
    fail(ErrorCode::invalid_argument, "it is {}, not {}", name_of(stored), name_of(given));
  }
  if (first > total || count > total - first) {
    fail(ErrorCode::invalid_argument, "{} elements from index {} pass the end of its {}", count,
         first, total);
  }
  const unsigned bits = bits_of(stored);
  if (first * bits % 8 != 0 || (first + count < total && count * bits % 8 != 0)) {
    fail(ErrorCode::invalid_argument, "a range of {} must begin and end on a byte",
         name_of(stored));
  }
  return first * bits / 8;
}

struct TensorStore::Writing {
  Catalog::Records records;
  std::vector<Origin> origins;
  Version before;  // Only for a range.
  std::shared_ptr<void> keep_alive;
};

struct TensorStore::Reading {
  std::vector<Version> versions;
  std::vector<std::shared_ptr<Fetched>> prefetches;
  std::vector<Origin> origins;
};

TensorStore::TensorStore(const StoreOptions& options, std::uint64_t staging_per_drive) try
    : volume(options, staging_per_drive),
      io(volume.engine, volume.drives, &volume.space),
      prefetcher(volume.engine, io),
      patches_(volume.engine.workers, most_patches) {
  reset(volume.history.take_newest());
  volume.engine.add_evictor([this](std::size_t) {
    prefetcher.clear();
    volume.engine.operations.drain();
  });
} catch (const Error& error) {
  throw_if_data_is_lost(error, options.paths);
}

TensorStore::~TensorStore() {
  prefetcher.clear();
  volume.engine.operations.drain();
  volume.space.stop();
}

void TensorStore::reset(Manifest manifest) {
  const std::lock_guard lock(order_mutex_);
  prefetcher.clear();
  volume.engine.operations.drain();
  catalog.reset(std::exchange(manifest.tensors, {}));
  base = std::move(manifest);
  base_revision = catalog.revision();
}

Manifest TensorStore::settled_manifest() {
  const std::lock_guard lock(order_mutex_);
  volume.engine.operations.drain();
  return {.tensors = catalog.written()};
}

void TensorStore::check() {
  volume.engine.home.require();
  volume.engine.operations.report_failure();
  volume.history.rethrow_failure();
}

Stats TensorStore::stats() const {
  volume.engine.home.require();
  Stats stats = volume.stats();
  stats.cache_hits = hits_;
  stats.cache_misses = misses_;
  return stats;
}

void TensorStore::erase(const SwapId& id) {
  catalog.erase(id.text());
  prefetcher.forget(id.text());
  prefetcher.advance();
}

Transfer TensorStore::put(std::span<const PutItem> batch, std::shared_ptr<void> keep_alive) {
  auto writing = std::make_shared<Writing>();
  writing->keep_alive = std::move(keep_alive);
  writing->records.reserve(batch.size());
  aio::Movement movement{Direction::write};
  for (const PutItem& item : batch) {
    const ConstTensorView& tensor = item.tensor;
    concerning(item.id.text(),
               [&] { volume.engine.admit(tensor.place, tensor.data, tensor.bytes()); });
    const std::uint64_t bytes = tensor.bytes();
    add_slices(movement, writing->origins, {writing->records.size(), 0}, tensor.data, bytes,
               tensor.place);
    writing->records.push_back(std::make_shared<TensorRecord>(
        TensorRecord{item.id.text(), tensor.dtype, tensor.shape,
                     std::vector<ExtentRef>(divide_up(bytes, piece_bytes))}));
  }
  const std::lock_guard lock(order_mutex_);
  return start_writing(std::move(writing), std::move(movement));
}

Transfer TensorStore::put_range(const SwapId& id, std::uint64_t first,
                                const ConstTensorView& values) {
  concerning(id.text(), [&] { volume.engine.admit(values.place, values.data, values.bytes()); });
  const std::lock_guard lock(order_mutex_);
  auto writing = std::make_shared<Writing>();
  writing->before = catalog.find(id.text());
  const TensorRecord& before = *writing->before.record;
  const std::uint64_t offset = concerning(id.text(), [&] {
    return checked_range(before.dtype, count_of(before.shape), values.dtype, first, values.count());
  });
  if (values.count() == 0) return {};
  writing->records.push_back(std::make_shared<TensorRecord>(TensorRecord{
      before.id, before.dtype, before.shape, std::vector<ExtentRef>(before.extents.size())}));
  aio::Movement movement{Direction::write};
  add_slices(movement, writing->origins, {0, offset}, values.data, values.bytes(), values.place);
  return start_writing(std::move(writing), std::move(movement));
}

Transfer TensorStore::start_writing(std::shared_ptr<Writing> writing, aio::Movement movement) {
  const auto operation = std::make_shared<aio::Operation>();
  const std::uint64_t ticket = catalog.begin_writes(writing->records, operation);
  for (const auto& record : writing->records) prefetcher.forget(record->id);
  movement.step = [this, writing](std::vector<aio::Slice> slices) {
    return write_slices(writing, std::move(slices));
  };
  movement.finish = [this, writing = std::move(writing), ticket](bool succeeded) {
    if (const auto& before = writing->before.record; before && succeeded) {
      std::vector<ExtentRef>& extents = writing->records.front()->extents;
      for (std::size_t index = 0; index < extents.size(); ++index) {
        if (!extents[index]) extents[index] = before->extents[index];
      }
    }
    catalog.end_writes(writing->records, ticket, succeeded);
    *writing = {};
    prefetcher.advance();
  };
  return volume.engine.start(std::move(movement), operation);
}

aio::Task TensorStore::write_slices(std::shared_ptr<Writing> writing,
                                    std::vector<aio::Slice> slices) {
  aio::Workers& workers = volume.engine.workers;
  const Version& before = writing->before;
  if (before.writer) co_await before.writer->completion.resume_on(workers);
  aio::Join join(workers);
  std::vector<Piece> pieces;
  pieces.reserve(slices.size());
  for (const aio::Slice& slice : slices) {
    const auto [item, offset] = writing->origins[slice.tag];
    TensorRecord& record = *writing->records[item];
    const std::size_t index = offset / piece_bytes;
    if (before.record && slice.size < before.record->extents[index]->size) {
      join.start(patches_.pass(patch_piece(*before.record, record, offset, slice)));
    } else {
      pieces.push_back({slice.memory, slice.size, &record.id, nullptr, 0, &record.extents[index]});
    }
  }
  join.start(io.write(std::move(pieces)));
  co_await join;
}

aio::Task TensorStore::patch_piece(const TensorRecord& before, TensorRecord& after,
                                   std::uint64_t offset, aio::Slice slice) {
  const std::size_t index = offset / piece_bytes;
  std::vector<std::byte> bytes(before.extents[index]->size);
  const std::vector<Piece> piece(1, {bytes.data(), bytes.size(), &after.id,
                                     before.extents[index].get(), 0, &after.extents[index]});
  co_await io.read(piece);
  std::memcpy(bytes.data() + offset % piece_bytes, slice.memory, slice.size);
  co_await io.write(piece);
}

Transfer TensorStore::get(std::span<const GetItem> batch, std::optional<std::uint64_t> first) {
  for (const GetItem& item : batch) {
    const TensorView& out = item.tensor;
    concerning(item.id.text(), [&] { volume.engine.admit(out.place, out.data, out.bytes()); });
  }
  const std::lock_guard lock(order_mutex_);
  auto reading = std::make_shared<Reading>();
  reading->versions.reserve(batch.size());
  aio::Movement movement{Direction::read};
  for (const GetItem& item : batch) {
    const TensorView& out = item.tensor;
    const TensorRecord& record =
        *reading->versions.emplace_back(catalog.find(item.id.text())).record;
    const std::uint64_t offset = concerning(record.id, [&]() -> std::uint64_t {
      if (first)
        return checked_range(record.dtype, count_of(record.shape), out.dtype, *first, out.count());
      require_whole(record, out);
      return 0;
    });
    add_slices(movement, reading->origins, {reading->prefetches.size(), offset}, out.data,
               out.bytes(), out.place);
    const bool more_may_follow = offset + out.bytes() < record.bytes();
    const bool hit =
        reading->prefetches.emplace_back(prefetcher.claim(record, more_may_follow)) != nullptr;
    ++(hit ? hits_ : misses_);
  }
  movement.step = [this, reading](std::vector<aio::Slice> slices) {
    return read_slices(reading, std::move(slices));
  };
  movement.finish = [this, reading](bool) {
    *reading = {};
    prefetcher.advance();
  };
  return volume.engine.start(std::move(movement));
}

aio::Task TensorStore::read_slices(std::shared_ptr<Reading> reading,
                                   std::vector<aio::Slice> slices) {
  aio::Workers& workers = volume.engine.workers;
  std::vector<Piece> pieces;
  std::vector<aio::Copy> copies;
  pieces.reserve(slices.size());
  for (const aio::Slice& slice : slices) {
    const auto [item, offset] = reading->origins[slice.tag];
    const Version& version = reading->versions[item];
    if (const Fetched* fetched = reading->prefetches[item].get()) {
      co_await fetched->reader->completion.resume_on(workers);
      copies.push_back({slice.memory, fetched->memory.data() + offset, slice.size});
    } else {
      if (version.writer) co_await version.writer->completion.resume_on(workers);
      pieces.push_back({slice.memory, slice.size, &version.record->id,
                        version.record->extents[offset / piece_bytes].get(), offset % piece_bytes});
    }
  }
  aio::Join join(workers);
  if (!pieces.empty()) join.start(io.read(std::move(pieces)));
  if (!copies.empty()) join.start(aio::copy_in_parallel(workers, std::move(copies)));
  co_await join;
}

std::shared_ptr<Fetched> TensorStore::swap_in(const SwapId& id) {
  const Version version = catalog.find(id.text());
  std::shared_ptr<Fetched> fetched = prefetcher.claim(*version.record, false);
  ++(fetched ? hits_ : misses_);
  if (!fetched) {
    aio::Lease memory = volume.engine.hold_making_room(version.record->bytes());
    if (!memory) {
      const aio::Pool& pool = volume.engine.pool;
      fail_id(ErrorCode::budget_too_small, id.text(),
              "swapping it in takes {}, but a memory budget of {} has {} free for whole tensors",
              format_size(version.record->bytes()), format_size(pool.memory().size()),
              format_size(pool.holding_free()));
    }
    fetched = prefetcher.fetch_now(version, std::move(memory));
  }
  Transfer(fetched->reader).wait();
  return fetched;
}

}  // namespace swapline::store
