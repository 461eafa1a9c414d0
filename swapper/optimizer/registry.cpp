#include "swapper/optimizer/registry.hpp"

#include <algorithm>
#include <set>

#include "aio/fail.hpp"
#include "swapper/rules/kernels.hpp"

namespace swapline::optimizer {
namespace {

bool is_gradient_type(DType dtype) {
  return dtype == DType::f32 || dtype == DType::bf16 || dtype == DType::f16;
}

void check_kernel(const RuleKernel& kernel, bool compact) {
  const RuleKernel* builtin = rules::find_builtin_kernel(kernel.name);
  if (compact && builtin == nullptr) {
    fail(ErrorCode::invalid_argument, "compact state takes a built-in rule, not {}",
         in_quotes(kernel.name));
  }
  if (builtin != nullptr && builtin != &kernel) {
    fail(ErrorCode::invalid_argument, "the name {} belongs to a built-in rule",
         in_quotes(kernel.name));
  }
  const auto is_usable = [](std::string_view name) {
    return !name.empty() && name.size() <= SwapId::longest;
  };
  std::set<std::string_view> fields = {"master", "weights"};
  const auto is_new = [&](std::string_view field) {
    return is_usable(field) && fields.insert(field).second;
  };
  if (!is_usable(kernel.name) || !std::ranges::all_of(kernel.fields, is_new)) {
    fail(ErrorCode::invalid_argument,
         "the rule {} needs a name, and fields with distinct names other than master and weights",
         in_quotes(kernel.name));
  }
}

[[noreturn]] void fail_overlap(const Parameter& added, const std::string& other) {
  fail_id(ErrorCode::invalid_argument, added.id,
          "its memory overlaps that of {}; tied parameters must have the same address, type, size "
          "and group, and be added outside flat partitions",
          in_quotes(other));
}

}  // namespace

void check_scale(DType dtype, float scale) {
  if (dtype != DType::f8_e4m3 && scale != 1) {
    fail(ErrorCode::invalid_argument, "only f8_e4m3 weights have a scale, and these are {}",
         name_of(dtype));
  }
  if (!std::isnormal(scale) || scale < 0) {
    fail(ErrorCode::invalid_argument, "the scale must be finite and above 0, not {}", scale);
  }
}

std::size_t Registry::add_group(Rule rule) {
  rule.validate();
  check_kernel(rule.kernel(), context_.compacts);
  context_.layout.groups.push_back(Group::of(rule.kernel()));
  rules_.push_back(std::move(rule));
  counts_.emplace_back();
  return rules_.size() - 1;
}

Rule& Registry::rule_of(std::size_t group) {
  if (group >= rules_.size()) {
    fail(ErrorCode::invalid_argument, "there is no group {}; the last is {}", group,
         rules_.size() - 1);
  }
  return rules_[group];
}

void Registry::validate_rules() const {
  for (std::size_t group = 0; group < rules_.size(); ++group) {
    try {
      rules_[group].validate();
    } catch (const Error& error) {
      fail(error.code(), "group {}: {}", group, error.what());
    }
    const RuleKernel& kept = *context_.layout.groups[group].kernel;
    const RuleKernel& wanted = rules_[group].kernel();
    if (counts_[group].parameters + counts_[group].partitions == 0 ||
        rules::can_serve(kept, wanted))
      continue;
    fail(ErrorCode::invalid_argument,
         "group {} keeps the state of {} and cannot change to {}; choose amsgrad, or a momentum "
         "above 0, before adding its parameters",
         group, in_quotes(kept.name), in_quotes(wanted.name));
  }
}

/// A group's state fields are those of its rule when the first parameter comes.
void Registry::prepare_group(std::size_t group) {
  const RuleKernel& kernel = rule_of(group).kernel();
  if (counts_[group].parameters + counts_[group].partitions > 0) return;
  check_kernel(kernel, context_.compacts);
  context_.layout.groups[group] = Group::of(kernel);
}

Parameter Registry::describe(std::string id, const TensorView& weights,
                             const ParameterOptions& options, bool stored) const {
  context_.layout.require_unused(id);
  return store::concerning(id, [&] {
    const DType gradient = options.gradient_type.value_or(
        is_gradient_type(weights.dtype) ? weights.dtype : DType::bf16);
    if (!is_gradient_type(gradient)) {
      fail(ErrorCode::invalid_argument, "gradient_type must be f32, bf16 or f16, not {}",
           name_of(gradient));
    }
    check_scale(weights.dtype, options.scale);
    context_.engine.devices.check_memory(weights.place, weights.data, stored ? 0 : weights.bytes());
    Parameter parameter{.weights = static_cast<std::byte*>(weights.data),
                        .group = options.group,
                        .scale = options.scale,
                        .stored = stored,
                        .compact = context_.compacts && rules::has_compact_state(weights.dtype),
                        .dtype = weights.dtype,
                        .gradient_dtype = gradient,
                        .count = weights.count(),
                        .id = id,
                        .shape = options.slice ? options.slice->whole_shape : weights.shape,
                        .first = options.slice ? options.slice->first : 0,
                        .is_slice = options.slice.has_value()};
    store::checked_range(DType::u8, count_of(parameter.shape), DType::u8, parameter.first,
                         parameter.count);
    if (!stored && parameter.count > 0 && !weights.place.on_host())
      parameter.place = Place::cuda(weights.place.gpu);
    context_.require_room_for(parameter);
    return parameter;
  });
}

std::optional<std::size_t> Registry::find_overlap(const AddressMap& addresses,
                                                  const Parameter& parameter) {
  if (parameter.stored || parameter.count == 0) return std::nullopt;
  const auto start = reinterpret_cast<std::uintptr_t>(parameter.weights);
  auto before = addresses.lower_bound(
      {parameter.place.gpu, start + bytes_of(parameter.dtype, parameter.count)});
  if (before == addresses.begin()) return std::nullopt;
  const auto& [address, end_and_index] = *--before;
  if (address.first != parameter.place.gpu || end_and_index.first <= start) return std::nullopt;
  return end_and_index.second;
}

void Registry::record(AddressMap& addresses, const Parameter& parameter, std::size_t index) {
  if (parameter.stored || parameter.count == 0) return;
  const auto start = reinterpret_cast<std::uintptr_t>(parameter.weights);
  addresses[{parameter.place.gpu, start}] = {start + bytes_of(parameter.dtype, parameter.count),
                                             index};
}

void Registry::note_home(const Parameter& parameter, std::size_t index) {
  record(addresses_, parameter, index);
  if (const int gpu = parameter.place.gpu; gpu >= 0 && !std::ranges::contains(context_.gpus, gpu)) {
    context_.gpus.push_back(gpu);
  }
}

void Registry::move_weights(ParameterRange range, const TensorView& weights) {
  Parameter& parameter = context_.layout.parameters[range.first];
  if (range.count != 1 || parameter.stored || parameter.lent_gradient != nullptr ||
      parameter.update_started) {
    fail(ErrorCode::invalid_state,
         "only one parameter's own weights can move, and not while it has a lent gradient");
  }
  if (weights.dtype != parameter.dtype || weights.count() != parameter.count) {
    fail(ErrorCode::invalid_argument, "it was registered as {} elements of {}, but is now {}",
         parameter.count, name_of(parameter.dtype),
         swapline::describe(weights.dtype, weights.shape));
  }
  context_.engine.devices.check_memory(weights.place, weights.data, weights.bytes());
  if (parameter.count == 0) return;
  // Another parameter may have moved into the old place already.
  const auto old =
      addresses_.find({parameter.place.gpu, reinterpret_cast<std::uintptr_t>(parameter.weights)});
  if (old != addresses_.end() && old->second.second == range.first) addresses_.erase(old);
  parameter.weights = static_cast<std::byte*>(weights.data);
  parameter.place = weights.place.on_host() ? Place::host() : Place::cuda(weights.place.gpu);
  note_home(parameter, range.first);
}

void Registry::insert(Parameter parameter) {
  Layout& layout = context_.layout;
  const std::size_t index = layout.parameters.size();
  note_home(parameter, index);
  context_.widen_staging_for(parameter);
  const std::uint32_t capacity = context_.tile_capacity(parameter);
  layout.append(std::move(parameter));
  layout.cut_into_tiles(index, capacity);
}

SwapId Registry::add(const std::optional<SwapId>& id, const TensorView& weights,
                     const ParameterOptions& options, bool stored) {
  prepare_group(options.group);
  std::size_t& position = counts_[options.group].parameters;
  SwapId given = id.value_or(fmt::format("group{}/param{}", options.group, position));
  Parameter parameter = describe(given.text(), weights, options, stored);
  parameter.kind = id ? SwapKind::named : SwapKind::unnamed;

  if (const auto index = find_overlap(addresses_, parameter)) {
    const Parameter& other = context_.layout.parameters[*index];
    const auto key = [](const Parameter& one) {
      return std::tie(one.weights, one.dtype, one.gradient_dtype, one.count, one.group);
    };
    if (key(other) != key(parameter)) fail_overlap(parameter, other.id);
    context_.layout.add_alias(*index, parameter.id);
  } else {
    insert(std::move(parameter));
  }
  ++position;
  return given;
}

Parameter Registry::describe_member(const FlatMember& member, std::string id,
                                    std::size_t group) const {
  ParameterOptions options{group, member.gradient_type, member.scale};
  if (member.whole_shape || member.first > 0) {
    options.slice = {member.whole_shape.value_or(member.weights.shape), member.first};
  }
  Parameter parameter =
      describe(std::move(id), member.weights, options, member.weights.data == nullptr);
  parameter.kind = SwapKind::member;
  return parameter;
}

SwapId Registry::add_flat_partition(std::size_t group, std::span<const FlatMember> members,
                                    unsigned rank) {
  prepare_group(group);
  Layout& layout = context_.layout;
  const std::string id =
      fmt::format("group{}/flat{}/rank{}", group, counts_[group].partitions, rank);
  layout.require_unused(id);
  if (members.empty()) fail_id(ErrorCode::invalid_argument, id, "a flat partition needs a member");

  std::vector<Parameter> parameters;
  std::set<std::string> ids = {id};
  AddressMap addresses;
  for (const FlatMember& member : members) {
    const std::size_t index = parameters.size();
    Parameter parameter = describe_member(
        member, member.id ? member.id->text() : fmt::format("{}/member{}", id, index), group);
    parameter.partition = id;
    parameter.offset = index > 0 ? parameters.back().offset + parameters.back().count : 0;
    if (!ids.insert(parameter.id).second)
      fail_id(ErrorCode::duplicate_id, parameter.id, "two members have this ID");
    if (const auto other = find_overlap(addresses_, parameter))
      fail_overlap(parameter, layout.parameters[*other].id);
    if (const auto other = find_overlap(addresses, parameter))
      fail_overlap(parameter, parameters[*other].id);
    record(addresses, parameter, index);
    parameters.push_back(std::move(parameter));
  }
  layout.seal();
  for (Parameter& parameter : parameters) insert(std::move(parameter));
  layout.seal();
  ++counts_[group].partitions;
  return id;
}

}  // namespace swapline::optimizer
