#include "swapper/optimizer/layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "swapper/rules/codec.hpp"

namespace swapline {

std::string_view name_of(SwapKind kind) {
  static constexpr std::array<std::string_view, 5> names = {"named", "unnamed", "member",
                                                            "flat_partition", "tensor"};
  return names.at(static_cast<std::size_t>(kind));
}

namespace optimizer {
namespace {

TileFormat format_of(const Parameter& parameter) {
  return {parameter.group, parameter.dtype, parameter.gradient_dtype, parameter.stored,
          parameter.compact};
}

}  // namespace

Group Group::of(const RuleKernel& kernel) {
  return {
      std::string(kernel.name), {kernel.fields.begin(), kernel.fields.end()}, kernel.pure, &kernel};
}

bool Parameter::is_trainable() const { return rules::has_codec(dtype); }

void Layout::require_unused(const std::string& id) const {
  if (contains(id)) fail_id(ErrorCode::duplicate_id, id, "this ID is registered already");
}

void Layout::append(Parameter parameter) {
  const ParameterRange own{parameters.size(), 1};
  const bool continues = !parameters.empty() && parameters.back().partition == parameter.partition;
  if (!parameter.partition.empty() && continues) {
    index_.at(parameter.partition).count += 1;
  } else if (!parameter.partition.empty()) {
    require_unused(parameter.partition);
    index_.emplace(parameter.partition, own);
  }
  // Growing step by step would take much of the time that opening a large store does.
  if (index_.bucket_count() < parameters.capacity()) index_.reserve(parameters.capacity());
  if (!index_.try_emplace(parameter.id, own).second) require_unused(parameter.id);
  const std::vector<std::string> aliases = std::exchange(parameter.aliases, {});
  parameters.push_back(std::move(parameter));
  for (const std::string& alias : aliases) add_alias(own.first, alias);
}

void Layout::add_alias(std::size_t parameter, const std::string& id) {
  require_unused(id);
  index_.emplace(id, ParameterRange{parameter, 1});
  parameters[parameter].aliases.push_back(id);
}

Tile Layout::empty_tile(const Parameter& like) const {
  const std::size_t fields = like.is_trainable() ? groups[like.group].fields.size() : 0;
  return {format_of(like), like.has_master(), fields};
}

void Layout::add_segment(Tile& tile, std::size_t parameter, std::uint64_t first,
                         std::uint32_t count) {
  parameters[parameter].segments.push_back(
      {&tile, static_cast<std::uint32_t>(tile.segments.size())});
  tile.segments.push_back({parameter, first, tile.count, count});
  tile.count += round_up(count, tile.alignment());
}

void Layout::cut_into_tiles(std::size_t parameter, std::uint32_t capacity) {
  const Parameter& cut = parameters[parameter];
  // Large parameters share no tile, so a frozen one costs nothing beside a trained one.
  if (cut.count > capacity / 2) {
    for (std::uint64_t first = 0; first < cut.count; first += capacity) {
      add_segment(add_tile(cut), parameter, first,
                  std::min<std::uint64_t>(capacity, cut.count - first));
    }
  } else if (cut.count > 0) {
    Tile*& open = open_tiles_[format_of(cut)];
    if (open == nullptr || open->count + cut.count > capacity) open = &add_tile(cut);
    add_segment(*open, parameter, 0, cut.count);
  }
}

ParameterRange Layout::find(const std::string& id) const {
  // Gradients mostly come in the order of registration, and after a step the index is out of cache.
  ++last_found_;
  if (last_found_ < parameters.size() && parameters[last_found_].id == id) return {last_found_, 1};
  const auto found = index_.find(id);
  if (found == index_.end()) fail_id(ErrorCode::unknown_id, id, "no parameter has this ID");
  last_found_ = found->second.first;
  return found->second;
}

std::uint64_t Layout::count_of(ParameterRange range) const {
  const Parameter& last = parameters[range.first + range.count - 1];
  return last.offset + last.count - parameters[range.first].offset;
}

std::vector<Touch> Layout::locate(ParameterRange range, std::uint64_t first,
                                  std::uint64_t count) const {
  if (const std::uint64_t total = count_of(range); first > total || count > total - first) {
    fail(ErrorCode::invalid_argument, "{} elements from index {} pass the end of its {}", count,
         first, total);
  }
  const auto members = std::span(parameters).subspan(range.first, range.count);
  const std::uint64_t start = members.front().offset + first;
  std::vector<Touch> touches;
  auto member = std::ranges::upper_bound(members, start, {}, &Parameter::offset) - 1;
  for (std::uint64_t done = 0; done < count; ++member) {
    if (member->count == 0) continue;
    const auto segment_start = [&](const SegmentRef& segment) {
      return member->offset + segment->first;
    };
    auto segment = std::ranges::upper_bound(member->segments, start + done, {}, segment_start) - 1;
    for (; segment != member->segments.end() && done < count; ++segment) {
      const auto skip = static_cast<std::uint32_t>(start + done - segment_start(*segment));
      const auto taken = static_cast<std::uint32_t>(
          std::min<std::uint64_t>((*segment)->count - skip, count - done));
      if (taken > 0) touches.push_back({*segment, skip, taken, done});
      done += taken;
    }
  }
  return touches;
}

SwapInfo Layout::info_of(const Parameter& parameter) const {
  SwapInfo info{parameter.id,    parameter.kind,  parameter.dtype,  parameter.shape,
                parameter.first, parameter.count, parameter.offset, parameter.group,
                parameter.steps, parameter.scale};
  const Tile like = empty_tile(parameter);
  if (like.first_field() > 0) info.fields.emplace_back("master");
  if (parameter.is_trainable()) {
    info.fields.append_range(groups[parameter.group].fields);
  }
  info.aliases = parameter.aliases;
  info.compact = parameter.compact;
  info.state_bytes = like.state_bytes(parameter.count);
  return info;
}

SwapInfo Layout::info(const std::string& id) const {
  const ParameterRange range = find(id);
  const Parameter& first = parameters[range.first];
  if (first.partition != id) return info_of(first);
  SwapInfo flat{.id = id,
                .kind = SwapKind::flat_partition,
                .shape = {count_of(range)},
                .count = count_of(range),
                .group = first.group};
  for (std::size_t index = 0; index < range.count; ++index) {
    flat.members.push_back(info_of(parameters[range.first + index]));
    flat.steps = std::max(flat.steps, flat.members.back().steps);
    flat.state_bytes += flat.members.back().state_bytes;
  }
  flat.fields = flat.members.front().fields;
  flat.compact = flat.members.front().compact;
  return flat;
}

std::size_t Layout::array_of(const Touch& touch, const std::string& field) const {
  const Tile& tile = *touch.segment.tile;
  if (tile.first_field() > 0 && field == "master") return 0;
  const std::vector<std::string>& fields = groups[tile.format.group].fields;
  const auto index = static_cast<std::size_t>(std::ranges::find(fields, field) - fields.begin());
  if (index < tile.field_count) return tile.first_field() + index;
  const Parameter& parameter = parameters[touch.segment->parameter];
  fail_id(ErrorCode::invalid_argument, parameter.id,
          "it has no state field {}; its fields are [{}]", in_quotes(field),
          fmt::join(info_of(parameter).fields, ", "));
}

std::vector<Tile*> Layout::tiles_of(ParameterRange range) const {
  std::vector<Tile*> found;
  std::unordered_set<const Tile*> seen;
  for (const Parameter& parameter : std::span(parameters).subspan(range.first, range.count)) {
    for (const SegmentRef& segment : parameter.segments) {
      if (range.count == 1 || seen.insert(segment.tile).second) found.push_back(segment.tile);
    }
  }
  return found;
}

Error Layout::about(const Tile& tile, const Error& error) const {
  if (!error.id().empty()) return error;
  const Parameter& first = parameters[tile.segments.front().parameter];
  std::string message = error.what();
  if (tile.segments.size() > 1) {
    message +=
        fmt::format(" (the tile holds {} parameters, from this one to {})", tile.segments.size(),
                    in_quotes(parameters[tile.segments.back().parameter].id));
  }
  if (!first.partition.empty()) message += fmt::format(" (in {})", in_quotes(first.partition));
  return Error(error.code(), message, {.system_errno = error.system_errno(), .file = error.file()})
      .concerning(first.id);
}

std::vector<std::vector<Touch>> by_tile(const std::vector<Touch>& touches) {
  std::vector<std::vector<Touch>> gathered;
  std::unordered_map<const Tile*, std::size_t> positions;
  for (const Touch& touch : touches) {
    const auto [position, is_new] = positions.try_emplace(touch.segment.tile, gathered.size());
    if (is_new) gathered.emplace_back();
    gathered[position->second].push_back(touch);
  }
  return gathered;
}

}  // namespace optimizer
}  // namespace swapline
