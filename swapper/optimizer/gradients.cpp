#include "swapper/optimizer/gradients.hpp"

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/optimizer/workspace.hpp"

namespace swapline::optimizer {
namespace {

void require_type(const Parameter& parameter, DType given, bool may_widen) {
  if (parameter.update_started) {
    fail_id(ErrorCode::invalid_state, parameter.id,
            "its update has started, so it takes no further gradient until the step has ended");
  }
  if (!parameter.is_trainable()) {
    fail_id(ErrorCode::invalid_argument, parameter.id,
            "{} weights take no gradient; those of f32, bf16, f16 and f8_e4m3 do",
            name_of(parameter.dtype));
  }
  const bool widens =
      parameter.gradient_dtype == DType::f32 && (given == DType::bf16 || given == DType::f16);
  if (given == parameter.gradient_dtype || (may_widen && widens)) return;
  fail_id(ErrorCode::invalid_argument, parameter.id,
          "the gradient is {}, but the parameter was registered with the gradient_type {}",
          name_of(given), name_of(parameter.gradient_dtype));
}

[[noreturn]] void fail_second_gradient(const Parameter& parameter) {
  fail_id(ErrorCode::invalid_state, parameter.id,
          "it has a gradient for this step already; to sum several, pass all of them to "
          "accumulate_gradient");
}

}  // namespace

void Gradients::lend(ParameterRange range, const ConstTensorView& gradient) {
  const std::span<Parameter> members = context_.layout[range];
  const std::uint64_t count = context_.layout.count_of(range);
  const bool fits = gradient.shape.size() == 1
                        ? gradient.shape[0] == count
                        : gradient.count() == count &&
                              (members.front().is_slice || gradient.shape == members.front().shape);
  if (!fits) {
    fail(ErrorCode::invalid_argument, "the gradient is {}, but the weights are {}",
         describe(gradient.dtype, gradient.shape),
         describe(members.front().dtype,
                  members.front().kind == SwapKind::member ? Shape{count} : members.front().shape));
  }
  const auto part_for = [&](const Parameter& member) {
    return aio::as_source(gradient.data) +
           bytes_of(gradient.dtype, member.offset - members.front().offset);
  };
  for (const Parameter& member : members) {
    require_type(member, gradient.dtype, false);
    if (gradient.place.gpu != member.place.gpu && member.count > 0) {
      fail_id(ErrorCode::invalid_argument, member.id,
              "the gradient is on {}, but the weights are on {}", gradient.place.name(),
              member.place.name());
    }
    if (member.has_gradient && member.lent_gradient != part_for(member))
      fail_second_gradient(member);
  }
  context_.engine.devices.check_memory(gradient.place, gradient.data, count);
  for (Parameter& member : members) {
    member.has_gradient = true;
    member.lent_gradient = part_for(member);
  }
}

void Gradients::accumulate(ParameterRange range, const ConstTensorView& gradient,
                           std::uint64_t first) {
  Layout& layout = context_.layout;
  const std::vector<Touch> touches = layout.locate(range, first, gradient.count());
  for (const Touch& touch : touches) {
    const Parameter& parameter = layout.parameters[touch.segment->parameter];
    require_type(parameter, gradient.dtype, true);
    if (parameter.lent_gradient != nullptr) fail_second_gradient(parameter);
  }
  context_.engine.devices.check_memory(gradient.place, gradient.data, gradient.count());

  for (const Touch& touch : touches)
    layout.parameters[touch.segment->parameter].has_gradient = true;
  try {
    cache_.change(PageKind::gradient, by_tile(touches), gradient,
                  [&](std::byte* page, const Touch& touch, const std::byte* values) {
                    const Tile& tile = *touch.segment.tile;
                    optimizer::accumulate(tile.format.gradient,
                                          page + tile.gradient_bytes(touch.offset()),
                                          !std::exchange(touch.segment->has_sum, true),
                                          gradient.dtype, values, touch.count);
                  });
  } catch (const std::exception& error) {
    failure_ = error.what();
    throw;
  }
}

void Gradients::clear() {
  const bool had_failed = !std::exchange(failure_, {}).empty();
  for (Parameter& parameter : context_.layout.parameters) {
    parameter.has_gradient = false;
    parameter.update_started = false;
    parameter.lent_gradient = nullptr;
  }
  for (Tile& tile : context_.layout.tiles) {
    if (tile.gradient.is_blank() && !had_failed) continue;
    tile.gradient = {nullptr, std::move(tile.gradient.memory)};
    for (Segment& segment : tile.segments) segment.has_sum = false;
  }
}

void Gradients::require_complete() const {
  if (!failure_.empty()) {
    fail(ErrorCode::invalid_state,
         "the gradients are incomplete, so call clear_gradients and deliver them again: {}",
         failure_);
  }
}

bool Gradients::has_any(const Tile& tile) const {
  return std::ranges::any_of(tile.segments, [this](const Segment& segment) {
    return context_.layout.parameters[segment.parameter].has_gradient;
  });
}

std::vector<Tile*> Gradients::active_tiles() const {
  require_complete();
  std::vector<Tile*> active;
  for (Tile& tile : context_.layout.tiles) {
    if (has_any(tile)) active.push_back(&tile);
  }
  return active;
}

GradientNorm Gradients::measure(const std::vector<Tile*>& tiles) {
  const aio::trace::Span span("gradient norm");
  std::vector<GradientNorm> norms(tiles.size());
  context_.sweep(
      tiles.size(), [&](std::size_t index) -> const Tile& { return *tiles[index]; },
      [&](std::size_t index) { return measure_tile(*tiles[index], norms[index]); });
  GradientNorm total;
  for (const GradientNorm& norm : norms) total.add(norm);
  return total;
}

aio::Task Gradients::measure_tile(Tile& tile, GradientNorm& norm) {
  Workspace space(context_, cache_, tile);
  const bool needs_array =
      tile.gradient.loaded || std::ranges::any_of(tile.segments, [&](const Segment& segment) {
        const Parameter& parameter = context_.layout.parameters[segment.parameter];
        return parameter.lent_gradient != nullptr && !parameter.place.on_host();
      });
  if (needs_array) {
    const Workspace::Needs needs{.gradient = true};
    co_await space.acquire(needs);
    co_await space.gather_gradients(false);
  }
  if (!tile.gradient.loaded && tile.gradient.extent) norm = tile.spilled_norm;
  for (std::size_t index = 0; index < tile.segments.size(); ++index) {
    const Segment& segment = tile.segments[index];
    if (space.parameter(index).lent_gradient != nullptr ||
        (segment.has_sum && tile.gradient.loaded)) {
      optimizer::measure(tile, segment, space.gradient_of(index), norm);
    }
  }
}

}  // namespace swapline::optimizer
