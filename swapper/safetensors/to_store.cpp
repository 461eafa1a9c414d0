#include "swapper/safetensors/to_store.hpp"

#include <algorithm>

#include "aio/fail.hpp"

namespace swapline::safetensors {
namespace {

using store::piece_bytes;

constexpr std::uint64_t largest_window = 16_MiB;

/// Hands out the pieces of the items' records, a window at a time.
class Feeder {
 public:
  Feeder(Gatherer& gatherer, std::span<const StoreItem> items)
      : gatherer_(gatherer), items_(items) {
    for (const auto& [id, source] : items) {
      records.push_back(std::make_shared<store::TensorRecord>(store::TensorRecord{
          id.text(), source->dtype, source->selection.shape,
          std::vector<store::ExtentRef>(divide_up(source->bytes, piece_bytes))}));
    }
  }

  /// Starts to fill `window`, and adds what it will hold to `pieces`.
  Transfer fill(std::span<std::byte> window, std::vector<store::Piece>& pieces) {
    std::vector<Target> targets;
    for (; item_ < items_.size(); ++item_, done_ = 0) {
      const std::shared_ptr<const Source>& source = items_[item_].source;
      store::TensorRecord& record = *records[item_];
      while (done_ < source->bytes) {
        const std::uint64_t size = std::min(piece_bytes, source->bytes - done_);
        if (size > window.size()) return gatherer_.start(std::move(targets));
        targets.push_back({source, done_, window.data(), size});
        pieces.push_back(
            {window.data(), size, &record.id, nullptr, 0, &record.extents[done_ / piece_bytes]});
        window = window.subspan(size);
        done_ += size;
      }
    }
    return gatherer_.start(std::move(targets));
  }

  store::Catalog::Records records;

 private:
  Gatherer& gatherer_;
  std::span<const StoreItem> items_;
  std::size_t item_ = 0;
  std::uint64_t done_ = 0;  // Bytes of that item.
};

aio::Lease hold_windows(aio::Pool& pool) {
  for (std::uint64_t window = largest_window; window >= piece_bytes; window /= 2) {
    if (aio::Lease both = pool.hold(2 * window)) return both;
  }
  fail(ErrorCode::budget_too_small, "a memory budget of {} has no {} left to load into a store",
       format_size(pool.memory().size()), format_size(2 * piece_bytes));
}

}  // namespace

void stream_to_store(aio::Engine& engine, Gatherer& gatherer, std::span<const StoreItem> items,
                     store::TensorStore& store, const SafetensorsReader::Poll& poll) {
  const aio::Lease memory = hold_windows(engine.pool);
  std::span<std::byte> window(memory.data(), memory.size() / 2);
  std::span<std::byte> other(memory.data() + window.size(), window.size());
  Feeder feeder(gatherer, items);
  std::vector<store::Piece> pieces;
  feeder.fill(window, pieces).wait();
  while (!pieces.empty()) {
    if (poll) poll();
    std::swap(window, other);
    std::vector<store::Piece> arrived = std::exchange(pieces, {});
    const Transfer reading = feeder.fill(window, pieces);
    aio::run_blocking(store.io.write(std::move(arrived)));
    reading.wait();
  }
  store.catalog.end_writes(feeder.records, store.catalog.begin_writes(feeder.records, nullptr),
                           true);
  for (const StoreItem& item : items) store.prefetcher.forget(item.id.text());
  store.prefetcher.advance();
}

}  // namespace swapline::safetensors
