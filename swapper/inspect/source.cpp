#include "swapper/inspect/source.hpp"

#include "aio/fail.hpp"
#include "swapper/inspect/swap_files.hpp"
#include "swapper/optimizer/saved_job.hpp"
#include "swapper/optimizer/saved_tile.hpp"

namespace swapline::inspect {
namespace {

using optimizer::SavedStore;
using optimizer::Tile;

class StoreSource : public Source {
 public:
  StoreSource(const optimizer::Paths& paths, const Target& target, View view, std::uint64_t memory,
              const IoOptions& io)
      : engine_(memory, memory, io),
        job_(engine_, paths,
             {.checkpoint = target.checkpoint, .prefers_checkpoint = view == View::portable},
             view == View::portable ? optimizer::Scope::portable : optimizer::Scope::fitting) {
    for (SavedStore& rank : job_.ranks) {
      rank.require_present();
      rank.skips_foreign_logs = true;
    }
  }

  std::optional<StoreSummary> summary() const override { return job_.summary(); }
  std::string_view extra() const override { return job_.ranks.front().manifest.extra; }
  std::optional<double> loss_scale() const override {
    const std::optional<optimizer::LossScale>& scale = job_.ranks.front().optimizer.loss_scale;
    return scale ? std::optional(scale->value) : std::nullopt;
  }
  void for_each(const std::function<void(const SwapInfo&)>& visit) const override {
    job_.for_each(visit);
  }
  SwapInfo info(const std::string& id) const override { return job_.info(id); }

  std::vector<Field> fields(const SwapInfo& info) const override {
    if (info.kind == SwapKind::tensor) return {{std::string(values_field), info.dtype}};
    std::vector<Field> fields = {{std::string(weights_field), info.dtype, info.scale}};
    for (const std::string& name : info.fields) fields.push_back({name});
    job_.any_tile(info.id, [&](const SavedStore& store, const Tile& tile) {
      for (Field& field : fields) note_limits(field, store, tile);
      return false;
    });
    return fields;
  }

  void read(std::vector<FieldRead> items) override {
    engine_.home.require();
    for (FieldRead& item : items) {
      // A user's rule may have a field of that name too.
      if (item.field == values_field && job_.info(item.id.text()).kind == SwapKind::tensor)
        item.field = weights_field;
    }
    job_.read(items);
  }

 private:
  static void note_limits(Field& field, const SavedStore& store, const Tile& tile) {
    if (optimizer::lacks_weights(store, tile, field.name)) {
      field.unread = "the weights are in the writer's memory; only a checkpoint has them";
    } else if (optimizer::lacks_rule(store, tile, field.name)) {
      field.outdated =
          fmt::format("only a program that has the rule {} can replay the steps in the log",
                      in_quotes(store.optimizer.layout.groups[tile.format.group].rule));
    } else if (tile.state.dirty && field.outdated.empty()) {
      field.outdated = "the writer's cache holds newer values than the disk";
    }
  }

  aio::Engine engine_;
  optimizer::SavedJob job_;
};

}  // namespace

void Source::for_each_array(const IdFilter& wanted,
                            const std::function<void(const SwapInfo&)>& visit) const {
  for_each([&](const SwapInfo& info) {
    const bool is_wanted = !wanted || wanted(info);
    if (is_wanted && info.members.empty()) visit(info);
    for (const SwapInfo& member : info.members) {
      if (is_wanted || wanted(member)) visit(member);
    }
  });
}

std::unique_ptr<Source> open_source(const Target& target, View view, std::uint64_t memory,
                                    const IoOptions& io) {
  const optimizer::Paths paths = optimizer::find_job(target.paths);
  if (!optimizer::holds_store(paths) && !optimizer::has_ranks(paths)) {
    if (auto files = open_swap_files(target, memory, io)) return files;
  }
  auto source = std::make_unique<StoreSource>(paths, target, view, memory, io);
  if (target.raw_type) {
    throw file_error(ErrorCode::invalid_argument, paths.front(),
                     "is a store, which knows its types; only DeepSpeed's files take one");
  }
  return source;
}

void check_memory(const Settings& settings) {
  constexpr std::uint64_t least = 4 * minimum_memory;
  if (settings.memory >= least) return;
  fail(ErrorCode::budget_too_small, "a memory budget of {} is too small; the least is {}",
       format_size(settings.memory), format_size(least));
}

}  // namespace swapline::inspect
