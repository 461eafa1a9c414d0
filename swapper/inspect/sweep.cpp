#include "swapper/inspect/sweep.hpp"

#include <algorithm>
#include <bit>
#include <future>

#include "aio/alignment.hpp"
#include "aio/async/workers.hpp"

namespace swapline::inspect {
namespace {

constexpr std::uint64_t alignment = 64;
constexpr std::size_t most_stretches = 16384;  // Bounds what a batch takes beside its data.

struct Batch {
  std::unique_ptr<std::byte[]> memory;  // NOLINT(modernize-avoid-c-arrays): not to be zeroed.
  std::vector<Stretch> stretches{};
  std::uint64_t bytes = 0;
};

class Batcher {
 public:
  Batcher(std::span<Source* const> sources, std::span<const Array> arrays, std::uint64_t share)
      : sources_(sources), rest_(arrays), share_(share) {}

  /// Leaves `batch` without stretches at the end.
  void fill(Batch& batch) {
    plan(batch);
    std::future<void> second;
    if (sources_.size() > 1) second = std::async(std::launch::async, [&] { read(batch, 1); });
    read(batch, 0);
    if (second.valid()) second.get();
  }

 private:
  void read(Batch& batch, std::size_t side) {
    std::vector<FieldRead> reads;
    reads.reserve(batch.stretches.size());
    for (const Stretch& one : batch.stretches) {
      std::byte* const out = batch.memory.get() + (one.data[side] - batch.memory.get());
      reads.push_back(
          {one.array->id, one.column->field, {out, one.column->dtype, {one.count}}, one.first});
    }
    sources_[side]->read(std::move(reads));
  }

  /// How many elements of the next array fit. A power of two mostly ends where a tile does.
  std::uint64_t fitting(std::uint64_t room) const {
    const Array& array = rest_.front();
    std::uint64_t bits = 0;
    for (const Array::Column& column : array.columns) bits += bits_of(column.dtype);
    const std::uint64_t padding = array.columns.size() * alignment;
    const std::uint64_t most = (room - std::min(room, padding)) * 8 / bits;
    const std::uint64_t left = array.count - next_;
    if (left <= most) return left;
    return room < share_ / 2 ? 0 : std::bit_floor(most);
  }

  void plan(Batch& batch) {
    batch.stretches.clear();
    batch.bytes = 0;
    std::uint64_t used = 0;
    while (!rest_.empty() && batch.stretches.size() < most_stretches) {
      const Array& array = rest_.front();
      if (next_ == array.count || array.columns.empty()) {
        rest_ = rest_.subspan(1);
        next_ = 0;
        continue;
      }
      const std::uint64_t count = fitting(share_ - used);
      if (count == 0) return;
      for (const Array::Column& column : array.columns) {
        const std::byte* const data = batch.memory.get() + used;
        batch.stretches.push_back({&array, &column, next_, count, {data, data + share_}});
        used += round_up(bytes_of(column.dtype, count), alignment);
        batch.bytes += bytes_of(column.dtype, count);
      }
      next_ += count;
    }
  }

  std::span<Source* const> sources_;
  std::span<const Array> rest_;
  std::uint64_t share_;  // Of a batch's memory, for each source.
  std::uint64_t next_ = 0;
};

}  // namespace

void sweep(std::span<Source* const> sources, std::span<const Array> arrays, std::uint64_t memory,
           const Settings& settings, const std::function<void(const Stretch&)>& visit) {
  std::uint64_t total = 0;
  for (const Array& array : arrays) {
    for (const Array::Column& column : array.columns) total += bytes_of(column.dtype, array.count);
  }
  const std::uint64_t share = round_down(memory / 2 / sources.size());
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  Batch current{std::make_unique_for_overwrite<std::byte[]>(share * sources.size())};
  Batch next{std::make_unique_for_overwrite<std::byte[]>(share * sources.size())};
  // NOLINTEND(modernize-avoid-c-arrays)
  Batcher batcher(sources, arrays, share);
  batcher.fill(current);
  for (std::uint64_t done = 0; !current.stretches.empty(); std::swap(current, next)) {
    std::future<void> reading = std::async(std::launch::async, [&] { batcher.fill(next); });
    {
      const aio::IeeeScope ieee;
      for (const Stretch& stretch : current.stretches) visit(stretch);
    }
    done += current.bytes;
    if (settings.progress) settings.progress(done, total);
    reading.get();
  }
}

}  // namespace swapline::inspect
