#include "swapper/optimizer/layout_match.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/rules/kernels.hpp"

namespace swapline::optimizer {
namespace {

/// All that must match, in words.
std::string signature_of(const Parameter& parameter) {
  std::string text =
      fmt::format("{} with {} gradients in group {}", describe(parameter.dtype, parameter.shape),
                  name_of(parameter.gradient_dtype), parameter.group);
  if (parameter.kind == SwapKind::member) {
    text += fmt::format(", {} elements from {} at offset {} of {}", parameter.count,
                        parameter.first, parameter.offset, in_quotes(parameter.partition));
  } else if (parameter.count < count_of(parameter.shape)) {
    text += fmt::format(", {} elements from {}", parameter.count, parameter.first);
  }
  if (!parameter.aliases.empty()) {
    std::vector<std::string> ids = parameter.aliases;
    ids.push_back(parameter.id);
    std::ranges::sort(ids);
    std::ranges::transform(ids, ids.begin(), in_quotes);
    text += fmt::format(", tied as {}", fmt::join(ids, " and "));
  }
  return text;
}

std::string signature_of(const Group& group) {
  return fmt::format("{}{} with the fields [{}]", group.pure ? "" : "the impure ",
                     in_quotes(group.rule), fmt::join(group.fields, ", "));
}

std::size_t counterpart(const Parameter& parameter, const Layout& other) {
  return other.find(parameter.id).first;
}

/// A checkpoint may hold a slice under its own shape, without saying what it is a slice of.
std::string signature_beside(const Parameter& saved, const Parameter& now) {
  if (saved.is_slice || !now.is_slice || saved.count != now.count ||
      saved.kind == SwapKind::member) {
    return signature_of(saved);
  }
  Parameter declared = saved;
  std::tie(declared.shape, declared.first) = std::tie(now.shape, now.first);
  return signature_of(declared);
}

void require_same_homes(const Layout& saved, const Layout& current) {
  const auto now = [&](const Segment& segment) -> const Parameter& {
    return current.parameters[counterpart(saved.parameters[segment.parameter], current)];
  };
  for (const Tile& tile : saved.tiles) {
    const Parameter& first = now(tile.segments.front());
    for (const Segment& segment : tile.segments) {
      if (now(segment).stored == first.stored) continue;
      fail_id(ErrorCode::layout_mismatch, now(segment).id,
              "it shares a tile with {}, so the weights of both or neither must live in the store",
              in_quotes(first.id));
    }
  }
}

}  // namespace

void require_same_groups(const Layout& saved, const Layout& current) {
  for (std::size_t index = 0; index < std::min(saved.groups.size(), current.groups.size());
       ++index) {
    const Group& before = saved.groups[index];
    const Group& now = current.groups[index];
    const bool used = std::ranges::contains(saved.parameters, index, &Parameter::group);
    if (!used || signature_of(before) == signature_of(now) ||
        (before.kernel != nullptr && rules::can_serve(*before.kernel, *now.kernel))) {
      continue;
    }
    fail(ErrorCode::layout_mismatch, "group {} has the rule {} in the checkpoint, but now {}",
         index, signature_of(before), signature_of(now));
  }
}

void require_same_layout(const Layout& saved, const Layout& current) {
  for (const Parameter& now : current.parameters) {
    if (!saved.contains(now.id)) {
      fail_id(ErrorCode::layout_mismatch, now.id,
              "it is registered, but the checkpoint does not have it");
    }
    const std::string before = signature_beside(saved.parameters[counterpart(now, saved)], now);
    if (before != signature_of(now)) {
      fail_id(ErrorCode::layout_mismatch, now.id, "the checkpoint has {}, but now it is {}", before,
              signature_of(now));
    }
  }
  for (const Parameter& before : saved.parameters) {
    if (current.contains(before.id)) continue;
    fail_id(ErrorCode::layout_mismatch, before.id,
            "the checkpoint has it, but it is not registered");
  }
  require_same_groups(saved, current);
  if (has_same_state_kind(saved, current)) require_same_homes(saved, current);
}

bool has_same_state_kind(const Layout& saved, const Layout& current) {
  return std::ranges::count(saved.parameters, true, &Parameter::compact) ==
         std::ranges::count(current.parameters, true, &Parameter::compact);
}

void take_over(Layout saved, Layout& current) {
  current.seal();
  current.tiles.clear();
  std::vector<std::size_t> renumbered;
  for (const Parameter& before : saved.parameters) {
    Parameter& now = current.parameters[renumbered.emplace_back(counterpart(before, current))];
    now.steps = before.steps;
    now.scale = before.scale;
    now.segments.clear();
    if (saved.groups[now.group].kernel != nullptr)
      current.groups[now.group] = saved.groups[now.group];
  }
  for (Tile& before : saved.tiles) {
    Tile& now = current.add_tile(current.parameters[renumbered[before.segments.front().parameter]]);
    for (const Segment& segment : before.segments) {
      current.add_segment(now, renumbered[segment.parameter], segment.first, segment.count);
      now.segments.back().digest = segment.digest;
    }
    now.state = std::move(before.state);
    now.log = std::move(before.log);
    now.log_room = before.log_room;
    now.weights = std::move(before.weights);
    now.weights_edited = now.weights.extent != nullptr;
  }
}

}  // namespace swapline::optimizer
