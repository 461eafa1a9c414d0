#include "zero3/plan.hpp"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "swapper/rules/codec.hpp"

namespace swapline::zero3 {
namespace {

constexpr std::uint64_t stretch_unit = 16;
constexpr std::uint64_t buffer_alignment = 256;

class Planner {
 public:
  Planner(const std::vector<Layer>& model, DType dtype, Plan& plan) : dtype_(dtype), plan_(plan) {
    for (const Layer& layer : model) {
      for (const ParameterSpec& spec : layer.parameters) {
        if (!spec.tied_to.empty()) shared_.insert(spec.tied_to);
      }
    }
  }

  void add(const Layer& layer) {
    if (!layer.forward || !layer.backward) {
      fail(ErrorCode::invalid_argument, "layer {} lacks its forward or backward",
           plan_.layers.size());
    }
    Usage usage;
    open_.clear();
    for (const ParameterSpec& spec : layer.parameters) {
      const Usage::Position home = spec.tied_to.empty() ? place(spec, layer.group) : tie(spec);
      if (!homes_.emplace(SwapId(spec.name).text(), home).second) {
        fail_id(ErrorCode::duplicate_id, spec.name,
                "two parameters have this name; to share one, set tied_to");
      }
      auto used = std::ranges::find(usage.partitions, home.partition);
      if (used == usage.partitions.end()) {
        used = usage.partitions.insert(used, home.partition);
      } else if (!spec.tied_to.empty()) {
        fail_id(ErrorCode::invalid_argument, spec.name,
                "its layer has this parameter already, under another name");
      }
      usage.parameters.push_back(
          {static_cast<std::size_t>(used - usage.partitions.begin()), home.member});
      plan_.signature += fmt::format("{} {} {} {} {};", spec.name, spec.tied_to,
                                     describe(spec.dtype.value_or(dtype_), spec.shape),
                                     spec.trainable, layer.group);
    }
    plan_.signature += layer.runs ? "?\n" : "\n";
    plan_.layers.push_back(std::move(usage));
  }

 private:
  Usage::Position place(const ParameterSpec& spec, std::size_t group) {
    const DType dtype = spec.dtype.value_or(dtype_);
    if (!rules::has_codec(dtype)) {
      fail_id(ErrorCode::invalid_argument, spec.name,
              "the driver keeps f32, bf16, f16 and f8_e4m3 weights, not {}", name_of(dtype));
    }
    // A tied parameter stands alone, so that its other layers gather nothing else.
    const bool is_alone = shared_.contains(spec.name);
    const auto open = std::ranges::find_if(open_, [&](std::size_t index) {
      return !is_alone && plan_.partitions[index].dtype == dtype &&
             plan_.partitions[index].trainable == spec.trainable;
    });
    const std::size_t index = open != open_.end() ? *open : plan_.partitions.size();
    if (open == open_.end()) {
      plan_.partitions.push_back({.group = group,
                                  .dtype = dtype,
                                  .trainable = spec.trainable,
                                  .first_layer = plan_.layers.size()});
      if (!is_alone) open_.push_back(index);
    }
    Partition& partition = plan_.partitions[index];
    partition.members.push_back({&spec, {partition.count, count_of(spec.shape)}});
    partition.count += count_of(spec.shape);
    return {index, partition.members.size() - 1};
  }

  Usage::Position tie(const ParameterSpec& spec) {
    const auto home = homes_.find(spec.tied_to);
    if (home == homes_.end()) {
      fail_id(ErrorCode::unknown_id, spec.name,
              "it is tied to {}, but no earlier parameter has that name", in_quotes(spec.tied_to));
    }
    Member& member = plan_.partitions[home->second.partition].members[home->second.member];
    if (member.spec->shape != spec.shape) {
      fail_id(ErrorCode::invalid_argument, spec.name, "it is tied to {}, which has another shape",
              in_quotes(spec.tied_to));
    }
    member.aliases.push_back(spec.name);
    return home->second;
  }

  DType dtype_;
  Plan& plan_;
  std::set<std::string> shared_;
  std::unordered_map<std::string, Usage::Position> homes_;  // With the plan's own index.
  std::vector<std::size_t> open_;                           // This layer's partitions.
};

}  // namespace

Range Range::within(Range other) const {
  const std::uint64_t start = std::clamp(other.first, first, end());
  return {start, std::clamp(other.end(), first, end()) - start};
}

Plan::Plan(const std::vector<Layer>& model, DType dtype, unsigned rank, unsigned rank_count)
    : ranks(rank_count) {
  Planner planner(model, dtype, *this);
  for (const Layer& layer : model) planner.add(layer);
  for (Partition& partition : partitions) {
    partition.stretch = round_up(divide_up(partition.count, ranks), stretch_unit);
    partition.own = Range{0, partition.count}.within({rank * partition.stretch, partition.stretch});
  }
}

std::vector<std::size_t> Plan::offsets(std::size_t layer, std::optional<DType> gradients) const {
  std::vector<std::size_t> starts = {0};
  for (const std::size_t index : layers[layer].partitions) {
    const Partition& partition = partitions[index];
    const std::uint64_t count = gradients && !partition.trainable ? 0 : partition.stretch * ranks;
    starts.push_back(starts.back() + round_up(bytes_of(gradients.value_or(partition.dtype), count),
                                              buffer_alignment));
  }
  return starts;
}

std::size_t Plan::largest_buffer(std::optional<DType> gradients) const {
  std::size_t largest = 0;
  for (std::size_t layer = 0; layer < layers.size(); ++layer)
    largest = std::max(largest, offsets(layer, gradients).back());
  return largest;
}

}  // namespace swapline::zero3
