#include "swapper/optimizer/state_access.hpp"

namespace swapline::optimizer {

StateAccess::StateAccess(Context& context, Cache& cache, std::span<const StateItem> items)
    : context_(context), cache_(cache), items_(items) {
  std::vector<Touch> touches;
  for (std::size_t index = 0; index < items.size(); ++index) {
    const StateItem& item = items[index];
    store::concerning(item.id.text(), [&] {
      for (Touch touch : context.layout.locate(context.layout.find(item.id.text()), item.first,
                                               item.values.size())) {
        touch.tag = index;
        array_of(touch);
        touches.push_back(touch);
      }
    });
  }
  tiles_ = by_tile(touches);
}

void StateAccess::read() {
  context_.sweep(
      tiles_.size(), [this](std::size_t index) -> const Tile& { return tile_at(index); },
      [this](std::size_t index) { return read_tile(tiles_[index]); });
}

aio::Task StateAccess::read_tile(const std::vector<Touch>& touches) {
  Tile& tile = *touches.front().segment.tile;
  Workspace space(context_, cache_, tile);
  const Workspace::Needs needs{.weights = tile.has_correction()};
  co_await space.open_state(needs);
  if (needs.weights) co_await space.fetch_weights(every_parameter);
  for (const Touch& touch : touches) {
    const std::byte* weights = needs.weights ? space.weights_of(touch.segment.index) : nullptr;
    space.arithmetic().read_array(array_of(touch), touch, weights, in_item(touch));
  }
}

void StateAccess::write() {
  for (const std::vector<Touch>& touches : tiles_) {
    Tile& tile = *touches.front().segment.tile;
    tile.log_room = context_.staggered_log_room(tile);
  }
  context_.sweep(
      tiles_.size(), [this](std::size_t index) -> const Tile& { return tile_at(index); },
      [this](std::size_t index) { return write_tile(tiles_[index]); });
}

aio::Task StateAccess::write_tile(const std::vector<Touch>& touches) {
  Tile& tile = *touches.front().segment.tile;
  Workspace space(context_, cache_, tile);
  const Workspace::Needs needs{};
  co_await space.open_state(needs);
  for (const Touch& touch : touches)
    space.arithmetic().write_array(array_of(touch), touch, in_item(touch));
  for (const Touch& touch : touches) {
    if (!tile.has_master || array_of(touch) != 0) continue;
    // The weights are left alone, and at the next step they win wherever they disagree.
    std::vector<std::byte> rounded(tile.weight_bytes(touch.segment->count));
    space.arithmetic().round_master(touch.segment.index, rounded.data(),
                                    space.parameter(touch.segment.index).scale);
    touch.segment->digest = space.digest_of(touch.segment.index, rounded.data());
    tile.weights_edited = true;
  }
  if (tile.state.memory) {
    tile.state.loaded = true;
    tile.state.dirty = true;
    co_return;
  }
  store::Space& disk = context_.volume.space;
  co_await disk.write(disk.reserve(tile.state_bytes()), space.state(), tile.state_bytes(),
                      tile.state.extent);
  tile.log.clear();
}

}  // namespace swapline::optimizer
