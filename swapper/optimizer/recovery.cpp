// The trainer's checkpoints, and its ways back to one.

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/optimizer/layout_match.hpp"
#include "swapper/optimizer/rebuild.hpp"
#include "swapper/optimizer/trainer.hpp"
#include "swapper/optimizer/weights.hpp"

namespace swapline::optimizer {

std::vector<Tile*> Trainer::all_tiles() {
  std::vector<Tile*> tiles;
  for (Tile& tile : context.layout.tiles) tiles.push_back(&tile);
  return tiles;
}

/// Only what the caller could change is taken now. The rest follows the update, in the background.
Transfer Trainer::checkpoint(const CheckpointOptions& options) {
  const aio::trace::Span span("checkpoint", options.name);
  if (background_ == Background::checkpoint) settle();
  require_ready();
  require_no_open_step();
  const std::lock_guard lock(context.tensors->history_mutex);
  context.volume.history.validate(options);
  if (agreement_) agreement_->confirm_previous();
  context.quiesce();
  save_callers_weights();
  if (last_checkpoint_ != never && last_checkpoint_ != steps_this_run_) {
    checkpoint_interval_ = steps_this_run_ - last_checkpoint_;
  }
  last_checkpoint_ = steps_this_run_;

  const auto operation = std::make_shared<aio::Operation>();
  background_ = Background::checkpoint;
  context.schedule.in_background(
      [=, this, manifest = context.tensors->settled_manifest()]() mutable {
        write_checkpoint(std::move(manifest), options, operation);
      });
  return Transfer(operation);
}

void Trainer::save_callers_weights() {
  std::vector<Tile*> tiles = all_tiles();
  std::erase_if(tiles, [this](const Tile* tile) {
    return tile->format.stored || context.schedule.will_imply_weights(*tile);
  });
  context.schedule.wait_for(tiles);
  context.sweep(tiles, [this](Tile& tile) { return save_weights(context, cache, tile); });
}

void Trainer::write_checkpoint(store::Manifest manifest, const CheckpointOptions& options,
                               const std::shared_ptr<aio::Operation>& operation) {
  const aio::trace::Span span("flush cache");
  try {
    context.schedule.rethrow_failure();
    const std::lock_guard lock(context.tensors->history_mutex);
    cache.flush(all_tiles(), {PageKind::state, PageKind::weights});
    describe_run(manifest);
    if (agreement_) agreement_->add_key_to(manifest);
    context.volume.history.checkpoint(std::move(manifest), options, operation).detach();
  } catch (...) {
    manifest = {};
    context.engine.operations.fail(operation, std::current_exception());
  }
}

std::optional<Resumed> Trainer::resume() {
  if (!awaits_resume_) return std::nullopt;
  if (agreement_ && agreement_->to_share_out()) return share_out(*agreement_->to_share_out());
  Resumed resumed = restore(context.tensors->base);
  context.tensors->base = {};
  return resumed;
}

Resumed Trainer::roll_back(const CheckpointId& checkpoint) {
  store::History& history = context.volume.history;
  store::Manifest target;
  // Later checkpoints go only once this one has proved whole on every rank, and fits the model.
  const auto load = [&] { target = history.load_whole(checkpoint); };
  agreement_ ? agreement_->together(load) : load();
  Resumed resumed = restore(target);
  irreversibly([&] {
    history.remove_after(target.info.number);
    context.tensors->reset({.tensors = std::move(target.tensors)});
  });
  return resumed;
}

void Trainer::delete_checkpoint(const CheckpointId& checkpoint) {
  store::History& history = context.volume.history;
  // The job cannot resume from a checkpoint that even one rank has deleted.
  const auto check = [&] { history.require_whole_fallback(checkpoint); };
  agreement_ ? agreement_->together(check) : check();
  history.remove(checkpoint);
}

Resumed Trainer::restore(const store::Manifest& manifest) {
  const unsigned saved_ranks = rank_count_of(manifest);
  if (!agreement_ && saved_ranks > 1) {
    throw file_error(
        ErrorCode::missing_file, manifest.file,
        fmt::format("is the share of one of {} ranks, but no other rank's store is in this folder",
                    saved_ranks));
  }
  SavedState saved = read_section(manifest);
  require_same_layout(saved.layout, context.layout);
  if (!has_same_state_kind(saved.layout, context.layout)) {
    Rebuild rebuild(context, cache, manifest.info.number);
    return take_up(manifest, saved.loss_scale, [&] { rebuild.run(); });
  }
  for (const Tile& tile : saved.layout.tiles) {
    try {
      context.require_room_for(tile);
    } catch (const Error& error) {
      throw saved.layout.about(tile, error);
    }
  }
  return take_up(manifest, saved.loss_scale, [&] {
    take_over(std::move(saved.layout), context.layout);
    context.sweep(all_tiles(),
                  [this](Tile& tile) { return restore_weights(context, cache, tile); });
  });
}

Resumed Trainer::share_out(const CheckpointKey& key) {
  std::deque<Layout> layouts;
  std::vector<const Layout*> all;
  for (const std::string& bytes : agreement_->exchange(encode_registration(context.layout))) {
    all.push_back(&layouts.emplace_back(decode_registration(bytes)));
  }
  std::optional<Rebuild> rebuild;
  agreement_->together(
      [&] { rebuild.emplace(context, cache, agreement_->job(), key, all, agreement_->rank()); });
  const SavedStore& own = rebuild->saved_rank(agreement_->rank());
  return take_up(own.manifest, own.optimizer.loss_scale,
                 [&] { agreement_->together([&] { rebuild->run(); }); });
}

Resumed Trainer::take_up(const store::Manifest& manifest,
                         const std::optional<LossScale>& loss_scale,
                         const std::function<void()>& load) {
  context.quiesce();
  irreversibly([&] {
    gradients.clear();
    cache.forget();
    load();
  });
  steps_done = manifest.info.step;
  if (loss_scale_ && loss_scale) loss_scale_ = loss_scale;
  awaits_resume_ = false;
  return {manifest.info, manifest.extra, rank_count_of(manifest)};
}

}  // namespace swapline::optimizer
