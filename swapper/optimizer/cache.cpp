#include "swapper/optimizer/cache.hpp"

#include <algorithm>
#include <cstring>

#include "swapper/optimizer/arithmetic.hpp"

namespace swapline::optimizer {
namespace {

constexpr std::size_t spare_count = 4;
constexpr std::uint64_t idle_steps_before_eviction = 8;

bool covers_tile(const std::vector<Touch>& touches) {
  const auto is_whole = [](const Touch& touch) { return touch.count == touch.segment->count; };
  return touches.size() == touches.front().segment.tile->segments.size() &&
         std::ranges::all_of(touches, is_whole);
}

void release(Page& page) {
  page.memory.release();
  page.loaded = false;
}

}  // namespace

Page& page_of(Tile& tile, PageKind kind) {
  if (kind == PageKind::state) return tile.state;
  return kind == PageKind::weights ? tile.weights : tile.gradient;
}

std::size_t page_bytes(const Tile& tile, PageKind kind) {
  if (kind == PageKind::state) return tile.state_bytes();
  return kind == PageKind::weights ? tile.weight_bytes() : tile.gradient_bytes();
}

Cache::Cache(Context& context) : context_(context) {
  context_.engine.add_evictor([this](std::size_t wanted) { evict_all(wanted); });
}

aio::Lease Cache::hold(std::size_t size) {
  aio::Pool& pool = context_.engine.pool;
  if (size == 0 || pool.holding_free() < size + left_for_tensors_) return {};
  return pool.hold(size);
}

void Cache::admit_state(const std::vector<Tile*>& tiles, std::uint64_t step, bool leading) {
  std::uint64_t wanted = 0;
  for (Tile* tile : tiles) {
    tile->last_step = step;
    if (!tile->state.memory) wanted += round_up(tile->state_bytes());
  }
  if (wanted == 0) return;
  // Once a step is enough, however many calls it makes.
  if (context_.engine.pool.holding_free() < wanted + left_for_tensors_ &&
      std::exchange(last_eviction_, step) != step) {
    context_.engine.operations.drain();  // State may be on its way in.
    std::vector<Tile*> idle;
    for (Tile& tile : context_.layout.tiles) {
      if (tile.state.memory && tile.last_step + idle_steps_before_eviction < step)
        idle.push_back(&tile);
    }
    flush(idle, {PageKind::state});
    for (Tile* tile : idle) release(tile->state);
  }

  const std::uint64_t free = context_.engine.pool.holding_free();
  const double share =
      static_cast<double>(free - std::min<std::uint64_t>(free, left_for_tensors_)) /
      static_cast<double>(wanted);
  double credit = 0;
  for (Tile* tile : tiles) {
    if (tile->state.memory) continue;
    const auto size = static_cast<double>(round_up(tile->state_bytes()));
    credit += leading ? size : size * share;
    if (credit < size) continue;
    tile->state.memory = hold(tile->state_bytes());
    credit -= size;
  }
}

aio::Task Cache::load(Tile& tile, PageKind kind, std::byte* memory) {
  if (const store::ExtentRef& extent = page_of(tile, kind).extent) {
    co_await context_.volume.drives.read(extent, memory);
  } else if (kind == PageKind::gradient) {
    clear_gradient(tile, memory);
  } else {
    std::memset(memory, 0, page_bytes(tile, kind));
  }
}

aio::Task Cache::write(Tile& tile, PageKind kind, std::byte* memory) {
  Page& page = page_of(tile, kind);
  if (kind ==
      PageKind::gradient) {  // While it is at hand, so that the step need not read it twice.
    tile.spilled_norm = {};
    for (const Segment& segment : tile.segments) {
      measure(tile, segment, memory + tile.gradient_bytes(segment.offset), tile.spilled_norm);
    }
  }
  store::Space& space = context_.volume.space;
  const std::size_t size = page_bytes(tile, kind);
  co_await space.write(space.reserve(size), memory, size, page.extent);
  page.dirty = false;
  if (kind == PageKind::state) tile.log.clear();
}

aio::Task Cache::flush_tile(Tile& tile, std::initializer_list<PageKind> kinds) {
  for (const PageKind kind : kinds) {
    Page& page = page_of(tile, kind);
    if (page.dirty) co_await write(tile, kind, page.memory.data());
  }
}

void Cache::flush(const std::vector<Tile*>& tiles, std::initializer_list<PageKind> kinds) {
  std::vector<Tile*> dirty;
  for (Tile* tile : tiles) {
    if (std::ranges::none_of(kinds, [&](PageKind kind) { return page_of(*tile, kind).dirty; }))
      continue;
    if (tile->state.dirty) tile->log_room = context_.staggered_log_room(*tile);
    dirty.push_back(tile);
  }
  context_.sweep(dirty, [&](Tile& tile) { return flush_tile(tile, kinds); });
}

/// Not before they are needed, since a run that lends its gradients has better use for the room.
void Cache::take_spares() {
  const std::size_t size = std::min<std::size_t>(1_MiB, context_.engine.pool.staging_size() / 12);
  while (spares_.size() < spare_count) spares_.push_back(context_.engine.hold_making_room(size));
}

void Cache::recall_spare(const std::deque<Occupant>::iterator& occupant) {
  if (occupant->kind == PageKind::weights) context_.engine.operations.drain();  // Reads may use it.
  flush({occupant->tile}, {occupant->kind});
  Page& page = page_of(*occupant->tile, occupant->kind);
  spares_.push_back(std::move(page.memory));
  page.loaded = false;
  occupants_.erase(occupant);
}

void Cache::recall_spares(const std::vector<Tile*>& tiles) {
  for (std::size_t index = occupants_.size(); index-- > 0;) {
    if (std::ranges::contains(tiles, occupants_[index].tile))
      recall_spare(occupants_.begin() + static_cast<std::ptrdiff_t>(index));
  }
}

void Cache::lend_spare(Tile& tile, PageKind kind) {
  if (spares_.empty()) recall_spare(occupants_.begin());
  if (spares_.back().size() < page_bytes(tile, kind)) return;
  page_of(tile, kind).memory = std::move(spares_.back());
  spares_.pop_back();
  occupants_.push_back({&tile, kind});
}

void Cache::change(PageKind kind, const std::vector<std::vector<Touch>>& tiles,
                   const ConstTensorView& source, const Apply& apply) {
  if (spares_.empty() && occupants_.empty()) take_spares();
  for (const std::vector<Touch>& touches : tiles) {
    Tile& tile = *touches.front().segment.tile;
    Page& page = page_of(tile, kind);
    if (!page.memory) page.memory = hold(page_bytes(tile, kind));
    const auto occupant = std::ranges::find_if(
        occupants_, [&](const Occupant& one) { return one.tile == &tile && one.kind == kind; });
    if (occupant != occupants_.end()) std::rotate(occupant, occupant + 1, occupants_.end());
    if (!page.memory && !covers_tile(touches)) lend_spare(tile, kind);
  }
  if (!source.place.on_host() && !tiles.empty()) {
    context_.engine.operations.drain();
    context_.engine.devices.pipeline(source.place.gpu).follow(source.place.stream);
  }
  context_.sweep(
      tiles.size(),
      [&](std::size_t index) -> const Tile& { return *tiles[index].front().segment.tile; },
      [&](std::size_t index) { return change_tile(kind, tiles[index], source, apply); });
}

aio::Task Cache::change_tile(PageKind kind, const std::vector<Touch>& touches,
                             const ConstTensorView& source, const Apply& apply) {
  Tile& tile = *touches.front().segment.tile;
  Page& page = page_of(tile, kind);
  const std::size_t own_size = page.memory ? 0 : round_up(page_bytes(tile, kind));
  const bool on_host = source.place.on_host();
  const aio::Lease staging = co_await context_.engine.pool.stage(
      own_size + (on_host ? 0 : bytes_of(source.dtype, tile.count)));
  std::byte* const memory = page.memory ? page.memory.data() : staging.data();

  std::vector<aio::Copy> copies;
  for (const Touch& touch : touches) {
    copies.push_back(
        {on_host ? nullptr : staging.data() + own_size + bytes_of(source.dtype, touch.offset()),
         aio::as_source(source.data) + bytes_of(source.dtype, touch.position),
         bytes_of(source.dtype, touch.count)});
  }
  if (!on_host) co_await context_.engine.devices.pipeline(source.place.gpu).copy(copies);
  if (!page.loaded && kind == PageKind::weights && covers_tile(touches)) {
    std::memset(memory, 0, page_bytes(tile, kind));
  } else if (!page.loaded) {
    co_await load(tile, kind, memory);
  }
  for (std::size_t index = 0; index < touches.size(); ++index) {
    apply(memory, touches[index], on_host ? copies[index].from : copies[index].to);
  }
  if (page.memory) {
    page.loaded = true;
    page.dirty = true;
  } else {
    co_await write(tile, kind, memory);
  }
}

void Cache::evict_all(std::size_t wanted) {
  context_.schedule.drain();
  // Room for the tensor in use, the one being read ahead and the one being written.
  left_for_tensors_ = std::max(left_for_tensors_, 3 * round_up(wanted));
  std::vector<Tile*> tiles;
  for (Tile& tile : context_.layout.tiles) tiles.push_back(&tile);
  flush(tiles, {PageKind::state, PageKind::weights, PageKind::gradient});
  forget();
}

void Cache::forget() {
  for (const Occupant& occupant : std::exchange(occupants_, {})) {
    spares_.push_back(std::move(page_of(*occupant.tile, occupant.kind).memory));
  }
  for (Tile& tile : context_.layout.tiles) {
    for (Page* page : {&tile.state, &tile.weights, &tile.gradient}) release(*page);
  }
}

}  // namespace swapline::optimizer
