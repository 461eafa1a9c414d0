#include "swapper/optimizer/saved_tile.hpp"

#include <algorithm>
#include <cstring>

#include "aio/fail.hpp"
#include "swapper/optimizer/arithmetic.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::optimizer {
namespace {

struct Needs {
  bool state = false;
  bool weights = false;
};

Needs needs_of(const Tile& tile, const std::string& field) {
  if (field == weights_field)
    return {!tile.weights.extent && tile.has_master && tile.state.extent, true};
  return {true, field == "master" && (tile.has_correction() || !tile.state.extent)};
}

/// Where a tile's arrays lie in staging.
struct Arrays {
  std::size_t logs;
  std::size_t weights;
  std::size_t end;

  Arrays(const Tile& tile, Needs needs)
      : logs(needs.state ? round_up(tile.state_bytes()) : 0),
        weights(logs + (needs.state ? tile.log.size() * round_up(tile.gradient_bytes()) : 0)),
        end(weights + (needs.weights ? round_up(tile.weight_bytes()) : 0)) {}
};

}  // namespace

bool lacks_weights(const SavedStore& store, const Tile& tile, const std::string& field) {
  return !store.has_weights(tile) && needs_of(tile, field).weights;
}

bool lacks_rule(const SavedStore& store, const Tile& tile, const std::string& field) {
  return !tile.log.empty() && store.optimizer.layout.groups[tile.format.group].kernel == nullptr &&
         needs_of(tile, field).state;
}

void check_request(const SavedStore& store, const Touch& touch, const FieldRead& item) {
  const Layout& layout = store.optimizer.layout;
  const Tile& tile = *touch.segment.tile;
  const Parameter& parameter = layout.parameters[touch.segment->parameter];
  const bool is_weights = item.field == weights_field;
  if (!is_weights) layout.array_of(touch, item.field);
  store::checked_range(is_weights ? parameter.dtype : DType::f32, parameter.count, item.out.dtype,
                       touch.segment->first + touch.skip, touch.count);
  if (lacks_weights(store, tile, item.field)) {
    fail(ErrorCode::unavailable,
         "its weights are in the writer's memory; read a checkpoint instead");
  }
  if (lacks_rule(store, tile, item.field) && !store.skips_foreign_logs) {
    fail(ErrorCode::unavailable, "only a program that has the rule {} can replay its log",
         in_quotes(layout.groups[parameter.group].rule));
  }
  if (const std::size_t size = Arrays(tile, {true, true}).end;
      size > store.engine.pool.staging_size()) {
    fail(ErrorCode::budget_too_small,
         "reading one of its tiles takes {}, but the memory budget leaves {} for that",
         format_size(size), format_size(store.engine.pool.staging_size()));
  }
}

aio::Task read_saved_tile(SavedStore& store, const std::vector<Touch>& touches,
                          std::span<const FieldRead> items) {
  const Layout& layout = store.optimizer.layout;
  const Tile& tile = *touches.front().segment.tile;
  Needs needs;
  for (const Touch& touch : touches) {
    const Needs own = needs_of(tile, items[touch.tag].field);
    needs = {needs.state || own.state, needs.weights || own.weights};
  }
  const Arrays arrays(tile, needs);
  const aio::Lease staging = co_await store.engine.pool.stage(arrays.end);
  std::byte* const weights = staging.data() + arrays.weights;

  aio::Join join(store.engine.workers);
  const auto load = [&](const store::ExtentRef& extent, std::size_t at, std::size_t end) {
    if (at == end) return;
    extent ? join.start(store.drives.read(extent, staging.data() + at))
           : void(std::memset(staging.data() + at, 0, end - at));
  };
  load(tile.state.extent, 0, arrays.logs);
  load(tile.weights.extent, arrays.weights, arrays.end);
  std::vector<const std::byte*> logs;
  for (std::size_t at = arrays.logs; at < arrays.weights; at += round_up(tile.gradient_bytes())) {
    load(tile.log[logs.size()].gradient, at, arrays.weights);
    logs.push_back(staging.data() + at);
  }
  co_await join;

  const Group& group = layout.groups[tile.format.group];
  if (group.kernel == nullptr) logs.clear();
  std::optional<TileArithmetic> arithmetic;
  if (needs.state) arithmetic.emplace(tile, group, staging.data(), logs);
  std::vector<bool> is_current(tile.segments.size());
  for (const Touch& touch : touches) {
    const FieldRead& item = items[touch.tag];
    const std::size_t index = touch.segment.index;
    std::byte* const own = weights + tile.weight_bytes(touch.segment->offset);
    if (arithmetic && !is_current[index]) {
      is_current[index] = true;
      arithmetic->replay(index);
      const float scale = layout.parameters[touch.segment->parameter].scale;
      if (tile.has_master && needs.weights && !tile.state.extent) {
        arithmetic->widen_weights(index, own, scale);
      } else if (tile.has_master && needs.weights && !tile.weights.extent) {
        arithmetic->round_master(index, own, scale);
      }
    }
    std::byte* const out =
        static_cast<std::byte*>(item.out.data) + bytes_of(item.out.dtype, touch.position);
    if (item.field == weights_field) {
      std::memcpy(out, own + tile.weight_bytes(touch.skip), tile.weight_bytes(touch.count));
    } else {
      arithmetic->read_array(layout.array_of(touch, item.field), touch, own,
                             reinterpret_cast<float*>(out));
    }
  }
}

}  // namespace swapline::optimizer
