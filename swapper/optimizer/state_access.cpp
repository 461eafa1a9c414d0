#include "swapper/optimizer/state_access.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "aio/fail.hpp"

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

/// Which of its tile's state arrays a touch concerns.
std::size_t StateAccess::array_of(const Touch& touch) const {
  const Tile& tile = *touch.segment.tile;
  const std::string& field = items_[touch.tag].field;
  if (tile.has_master && field == "master") return 0;
  const std::vector<std::string>& fields = context_.layout.groups[tile.format.group].fields;
  const auto index = static_cast<std::size_t>(std::ranges::find(fields, field) - fields.begin());
  if (index < tile.field_count) return index + (tile.has_master ? 1 : 0);
  const std::string& id = context_.layout.parameters[touch.segment->parameter].id;
  fail_id(ErrorCode::invalid_argument, id, "it has no state field {}; its fields are [{}]",
          in_quotes(field), fmt::join(context_.layout.info(id).fields, ", "));
}

float* StateAccess::in_tile(const Workspace& space, const Touch& touch) const {
  return reinterpret_cast<float*>(space.state()) + array_of(touch) * touch.segment.tile->count +
         touch.offset();
}

void StateAccess::read() {
  context_.sweep(
      tiles_.size(), [this](std::size_t index) -> const Tile& { return tile_at(index); },
      [this](std::size_t index) { return read_tile(tiles_[index]); });
}

aio::Task StateAccess::read_tile(const std::vector<Touch>& touches) {
  Workspace space(context_, cache_, *touches.front().segment.tile);
  const Workspace::Needs needs{};
  co_await space.open_state(needs);
  for (const Touch& touch : touches)
    std::copy_n(in_tile(space, touch), touch.count, in_item(touch));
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
    std::copy_n(in_item(touch), touch.count, in_tile(space, touch));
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
