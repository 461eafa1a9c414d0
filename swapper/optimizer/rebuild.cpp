#include "swapper/optimizer/rebuild.hpp"

#include <algorithm>
#include <unordered_set>

#include "aio/fail.hpp"
#include "swapper/optimizer/layout_match.hpp"
#include "swapper/optimizer/state_access.hpp"
#include "swapper/optimizer/weights.hpp"
#include "swapper/optimizer/whole_names.hpp"

namespace swapline::optimizer {
namespace {

constexpr std::uint64_t batch_elements = 1U << 20U;

Paths directories_of(const Context& context) {
  const std::vector<std::string> paths = context.volume.drives.paths();
  return {paths.begin(), paths.end()};
}

std::string signature_of(DType dtype, const Shape& shape, std::size_t group) {
  return fmt::format("{} in group {}", describe(dtype, shape), group);
}

}  // namespace

Rebuild::Rebuild(Context& context, Cache& cache, std::uint64_t checkpoint)
    : context_(context),
      cache_(cache),
      saved_(context.engine, directories_of(context), {checkpoint}, Scope::store) {
  for (const Parameter& parameter : context.layout.parameters)
    sources_.push_back({parameter.id, 0});
}

Rebuild::Rebuild(Context& context, Cache& cache, const Paths& job, const CheckpointKey& key,
                 const std::vector<const Layout*>& layouts, unsigned rank)
    : context_(context), cache_(cache), saved_(context.engine, job, {.key = key}, Scope::wholes) {
  const std::vector<std::vector<std::string>> names = whole_names(layouts);
  require_same_wholes(layouts, names);
  for (const SavedStore& store : saved_.ranks)
    require_same_groups(store.optimizer.layout, context.layout);
  for (const Parameter& parameter : context.layout.parameters) {
    sources_.push_back({names[rank][sources_.size()], parameter.first});
  }
}

void Rebuild::require_same_wholes(const std::vector<const Layout*>& layouts,
                                  const std::vector<std::vector<std::string>>& names) const {
  const std::string change = fmt::format("the checkpoint was saved on {} ranks and this job has {}",
                                         saved_.ranks.size(), layouts.size());
  std::unordered_set<std::string> registered;
  for (std::size_t rank = 0; rank < layouts.size(); ++rank) {
    for (std::size_t index = 0; index < names[rank].size(); ++index) {
      const std::string& name = names[rank][index];
      const Parameter& now = layouts[rank]->parameters[index];
      if (name.empty()) continue;
      if (name == rank_prefix(rank) + now.id || saved_.contains(rank_prefix(0) + name)) {
        fail_id(ErrorCode::layout_mismatch, now.id,
                "{}, but it is not declared as a slice of consecutive elements, so it cannot be "
                "shared out anew",
                change);
      }
      if (!saved_.contains(name))
        fail_id(ErrorCode::layout_mismatch, name,
                "it is registered, but the checkpoint does not have it");
      const SwapInfo before = saved_.info(name);
      const std::string wanted = signature_of(now.dtype, now.shape, now.group);
      if (const std::string found = signature_of(before.dtype, before.shape, before.group);
          found != wanted) {
        fail_id(ErrorCode::layout_mismatch, name, "the checkpoint has {}, but now it is {}", found,
                wanted);
      }
      registered.insert(before.id);
    }
  }
  for (const SwapInfo& before : saved_.list()) {
    if (before.kind == SwapKind::tensor) {
      fail_id(ErrorCode::layout_mismatch, before.id,
              "{}, but this is a whole tensor, which belongs to its rank", change);
    }
    if (!registered.contains(before.id))
      fail_id(ErrorCode::layout_mismatch, before.id,
              "the checkpoint has it, but it is not registered");
  }
}

/// Built-in rules keep the state that they had, and a user's rule is needed to replay its logs.
void Rebuild::adopt_groups() {
  std::vector<Group>& groups = context_.layout.groups;
  for (SavedStore& store : saved_.ranks) {
    Layout& saved = store.optimizer.layout;
    for (const Parameter& parameter : saved.parameters) {
      if (parameter.group >= groups.size()) continue;
      Group& before = saved.groups[parameter.group];
      if (before.kernel == nullptr) before.kernel = groups[parameter.group].kernel;
      if (before.kernel != groups[parameter.group].kernel) groups[parameter.group] = before;
    }
  }
}

void Rebuild::run() {
  adopt_groups();
  context_.cut_anew();
  for (Parameter& parameter : context_.layout.parameters) {
    const std::string& id = sources_[has_state_.size()].id;
    has_state_.push_back(!id.empty() &&
                         saved_.any_tile(id, [](const SavedStore&, const Tile& tile) {
                           return tile.state.extent != nullptr;
                         }));
    if (id.empty()) continue;
    const SwapInfo before = saved_.info(id);
    parameter.steps = before.steps;
    parameter.scale = before.scale;
  }
  std::vector<Tile*> batch;
  std::uint64_t elements = 0;
  for (Tile& tile : context_.layout.tiles) {
    batch.push_back(&tile);
    elements += tile.count;
    if (elements < batch_elements && &tile != &context_.layout.tiles.back()) continue;
    copy(std::exchange(batch, {}));
    elements = 0;
  }
}

void Rebuild::copy(const std::vector<Tile*>& tiles) {
  const Layout& layout = context_.layout;
  std::vector<std::vector<std::byte>> weights;
  std::vector<std::vector<float>> fields;
  std::vector<FieldRead> reads;
  std::vector<StateItem> writes;
  for (const Tile* tile : tiles) {
    std::byte* const array = weights.emplace_back(tile->weight_bytes()).data();
    for (const Segment& segment : tile->segments) {
      const Parameter& parameter = layout.parameters[segment.parameter];
      const Source& source = sources_[segment.parameter];
      reads.push_back(
          {source.id,
           std::string(weights_field),
           {array + tile->weight_bytes(segment.offset), parameter.dtype, {segment.count}},
           source.first + segment.first});
      if (!has_state_[segment.parameter]) continue;
      for (const std::string& field : layout.info_of(parameter).fields) {
        const std::span<float> values = fields.emplace_back(segment.count);
        reads.push_back({source.id, field, view_of(values), source.first + segment.first});
        writes.push_back({parameter.id, field, values, segment.first});
      }
    }
  }
  saved_.read(reads);
  context_.sweep(
      tiles.size(), [&](std::size_t index) -> const Tile& { return *tiles[index]; },
      [&](std::size_t index) {
        return replace_weights(context_, cache_, *tiles[index], weights[index].data());
      });
  StateAccess(context_, cache_, writes).write();
}

}  // namespace swapline::optimizer
