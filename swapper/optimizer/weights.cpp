#include "swapper/optimizer/weights.hpp"

#include <algorithm>
#include <cstring>

#include "aio/fail.hpp"
#include "swapper/store/checksum.hpp"

namespace swapline::optimizer {
namespace {

std::vector<std::uint64_t> live_digests(const Tile& tile, const Workspace& space) {
  std::vector<std::uint64_t> digests;
  for (std::size_t index = 0; index < tile.segments.size(); ++index) {
    digests.push_back(space.digest_of(index, space.weights_of(index)));
  }
  return digests;
}

std::uint64_t combined(const std::vector<std::uint64_t>& digests) {
  return store::checksum_of(digests.data(), digests.size() * sizeof(std::uint64_t));
}

std::span<std::byte> in_array(const Tile& tile, const Workspace& space, std::size_t index) {
  const Segment& segment = tile.segments[index];
  return {space.weight_array() + tile.weight_bytes(segment.offset),
          tile.weight_bytes(segment.count)};
}

/// Takes the weights in the workspace's array to wherever they live.
aio::Task deliver(Tile& tile, Workspace& space) {
  for (std::size_t index = 0; index < tile.segments.size(); ++index) {
    const std::span<std::byte> slot = in_array(tile, space, index);
    if (slot.data() != space.weights_of(index))
      std::memcpy(space.weights_of(index), slot.data(), slot.size());
  }
  tile.saved_digest = combined(live_digests(tile, space));
  co_await space.return_weights(every_parameter);
}

/// Where a slice of stored weights is to be read from; zeros if neither is set.
struct StoredSource {
  const std::byte* cached;
  store::ExtentRef extent;
  std::size_t skip;
};

struct StoredRead {
  std::string id;
  std::vector<StoredSource> sources{};
};

aio::Task read_slices(store::PieceIo& io, std::shared_ptr<const StoredRead> read,
                      std::vector<aio::Slice> slices) {
  std::vector<store::Piece> pieces;
  for (const aio::Slice& slice : slices) {
    const StoredSource& source = read->sources[slice.tag];
    if (source.cached != nullptr) {
      std::memcpy(slice.memory, source.cached + source.skip, slice.size);
    } else if (source.extent) {
      pieces.push_back({slice.memory, slice.size, &read->id, source.extent.get(), source.skip});
    } else {
      std::memset(slice.memory, 0, slice.size);
    }
  }
  co_await io.read(std::move(pieces));
}

}  // namespace

aio::Task round_masters(Context& context, Cache& cache, Tile& tile, SegmentFilter wanted) {
  Workspace space(context, cache, tile);
  const Workspace::Needs needs{.weights = true};
  co_await space.open_state(needs);
  if (tile.format.stored) co_await space.fetch_weights(every_parameter);
  const TileArithmetic arithmetic = space.arithmetic();
  for (std::size_t index = 0; index < tile.segments.size(); ++index) {
    if (!wanted(space.parameter(index))) continue;
    arithmetic.round_master(index, space.weights_of(index), space.parameter(index).scale);
    tile.segments[index].digest = space.digest_of(index, space.weights_of(index));
  }
  co_await space.return_weights(std::move(wanted));
}

aio::Task save_weights(Context& context, Cache& cache, Tile& tile) {
  if (tile.format.stored) co_return;
  // Most tiles need only be looked at, which on the host takes no staging.
  const bool may_be_implied = tile.has_master && !tile.state.is_blank();
  if (tile.weights.extent || may_be_implied) {
    Workspace space(context, cache, tile);
    const Workspace::Needs needs{.weights = true};
    co_await space.acquire(needs);
    co_await space.fetch_weights(every_parameter);
    const std::vector<std::uint64_t> digests = live_digests(tile, space);
    if (tile.weights.extent && combined(digests) == tile.saved_digest) co_return;
    tile.weights.extent.reset();
    if (may_be_implied && std::ranges::equal(digests, tile.segments, {}, {}, &Segment::digest)) {
      co_return;
    }
  }
  Workspace space(context, cache, tile);
  const Workspace::Needs needs{.weight_array = true};
  co_await space.acquire(needs);
  if (tile.segments.front().count < tile.count)
    std::memset(space.weight_array(), 0, tile.weight_bytes());
  co_await space.fetch_weights(every_parameter);
  for (std::size_t index = 0; index < tile.segments.size(); ++index) {
    const std::span<std::byte> slot = in_array(tile, space, index);
    if (slot.data() != space.weights_of(index))
      std::memcpy(slot.data(), space.weights_of(index), slot.size());
  }
  tile.saved_digest = combined(live_digests(tile, space));
  store::Space& disk = context.volume.space;
  co_await disk.write(disk.reserve(tile.weight_bytes()), space.weight_array(), tile.weight_bytes(),
                      tile.weights.extent);
}

aio::Task restore_weights(Context& context, Cache& cache, Tile& tile) {
  if (!tile.weights.extent && tile.has_master && tile.state.extent) {
    const std::vector<Segment> expected = tile.segments;
    co_await round_masters(context, cache, tile, every_parameter);
    if (std::ranges::equal(expected, tile.segments, {}, &Segment::digest, &Segment::digest))
      co_return;
    fail(ErrorCode::layout_mismatch,
         "replaying its log does not give the weights that were saved; has the rule {} changed?",
         in_quotes(context.layout.groups[tile.format.group].rule));
  }
  if (tile.format.stored) co_return;
  Workspace space(context, cache, tile);
  const Workspace::Needs needs{.weight_array = true};
  co_await space.acquire(needs);
  co_await cache.load(tile, PageKind::weights, space.weight_array());
  co_await deliver(tile, space);
}

aio::Task replace_weights(Context& context, Cache& cache, Tile& tile, const std::byte* array) {
  Workspace space(context, cache, tile);
  const Workspace::Needs needs{.weight_array = true};
  co_await space.acquire(needs);
  std::memcpy(space.weight_array(), array, tile.weight_bytes());
  co_await deliver(tile, space);
}

std::vector<Touch> locate_stored(Context& context, ParameterRange range,
                                 const ConstTensorView& view, std::uint64_t first) {
  std::vector<Touch> touches = context.layout.locate(range, first, view.count());
  for (const Touch& touch : touches) {
    const Parameter& parameter = context.layout.parameters[touch.segment->parameter];
    if (!parameter.stored) {
      fail_id(ErrorCode::invalid_argument, parameter.id,
              "its weights are in the caller's memory, not in the store");
    }
    store::checked_range(parameter.dtype, parameter.count, view.dtype,
                         touch.segment->first + touch.skip, touch.count);
    if (touch.position * bits_of(view.dtype) % 8 != 0) {
      fail_id(ErrorCode::invalid_argument, parameter.id,
              "it does not begin on a byte of its partition");
    }
  }
  context.engine.devices.check_memory(view.place, view.data, view.bytes());
  return touches;
}

void write_stored(Cache& cache, const std::vector<Touch>& touches, const ConstTensorView& values) {
  cache.change(PageKind::weights, by_tile(touches), values,
               [](std::byte* page, const Touch& touch, const std::byte* from) {
                 Tile& tile = *touch.segment.tile;
                 std::memcpy(page + tile.weight_bytes(touch.offset()), from,
                             tile.weight_bytes(touch.count));
                 tile.weights_edited = true;
               });
}

Transfer read_stored(Context& context, const std::string& id, const std::vector<Touch>& touches,
                     const TensorView& out) {
  context.engine.admit(out.place, out.data, out.bytes());  // First, since it may evict pages.
  auto read = std::make_shared<StoredRead>(StoredRead{id});
  aio::Movement movement{Direction::read};
  for (const Touch& touch : touches) {
    const Tile& tile = *touch.segment.tile;
    std::byte* const to = static_cast<std::byte*>(out.data) + tile.weight_bytes(touch.position);
    const std::size_t size = tile.weight_bytes(touch.count);
    for (std::size_t at = 0; at < size; at += aio::largest_slice) {
      movement.add(out.place,
                   {to + at, std::min(aio::largest_slice, size - at), read->sources.size()});
      // A checkpoint may be replacing the extent of a page that is in memory.
      read->sources.push_back({tile.weights.loaded ? tile.weights.memory.data() : nullptr,
                               tile.weights.loaded ? nullptr : tile.weights.extent,
                               tile.weight_bytes(touch.offset()) + at});
    }
  }
  movement.step = [&io = context.tensors->io, read](std::vector<aio::Slice> slices) {
    return read_slices(io, read, std::move(slices));
  };
  return context.engine.start(std::move(movement));
}

}  // namespace swapline::optimizer
