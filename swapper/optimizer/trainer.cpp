#include "swapper/optimizer/trainer.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "aio/fail.hpp"
#include "swapper/optimizer/layout_match.hpp"
#include "swapper/optimizer/update.hpp"
#include "swapper/optimizer/weights.hpp"

namespace swapline::optimizer {
namespace {

// Writing a log entry each step costs less than a snapshot each checkpoint up to this interval.
constexpr std::uint64_t longest_write_through_interval = 2;

// A loss scale stays where it and its inverse are normal floats.
constexpr double least_loss_scale = 0x1p-126;
constexpr double greatest_loss_scale = 0x1p126;

void check_loss_scale(std::string_view name, double value) {
  if (value >= least_loss_scale && value <= greatest_loss_scale) return;
  fail(ErrorCode::invalid_argument, "{} must be above 0 and within fp32's range, not {}", name,
       value);
}

SwapperOptions checked(const SwapperOptions& options, const Rule& rule) {
  rule.validate();
  if (const auto& scaling = options.loss_scaling) {
    check_loss_scale("loss_scaling.initial", scaling->initial);
    if (!(scaling->growth > 1 && std::isfinite(scaling->growth) && scaling->backoff > 0 &&
          scaling->backoff < 1 && scaling->growth_interval > 0)) {
      fail(ErrorCode::invalid_argument,
           "loss_scaling needs growth above 1, backoff between 0 and 1, and growth_interval above "
           "0");
    }
  }
  return options;
}

}  // namespace

Trainer::Trainer(const SwapperOptions& options, Rule rule)
    : context(checked(options, rule)),
      cache(context),
      registry(context),
      gradients(context, cache),
      loss_scaling_(options.loss_scaling) {
  if (options.ranks && options.durable) agreement_.emplace(*options.ranks, *context.tensors);
  awaits_resume_ = has_section(context.tensors->base);
  if (loss_scaling_) loss_scale_ = LossScale{loss_scaling_->initial};
  registry.add_group(std::move(rule));
}

Trainer::~Trainer() { context.engine.operations.drain(); }

void Trainer::require_sound() {
  if (failure_) std::rethrow_exception(failure_);
  context.tensors->check();
}

void Trainer::require_ready() {
  require_sound();
  if (!awaits_resume_) return;
  throw file_error(ErrorCode::invalid_state, context.volume.drives.home(),
                   "holds a checkpoint: register the parameters, and then call resume()");
}

StepResult Trainer::step(const StepOptions& options) {
  require_ready();
  const aio::IeeeScope ieee;
  if (options.max_grad_norm && !(*options.max_grad_norm > 0)) {
    fail(ErrorCode::invalid_argument,
         "max_grad_norm must be above 0, not {}; leave it unset not to clip",
         *options.max_grad_norm);
  }
  const double scale = options.loss_scale * loss_scale();
  check_loss_scale("loss_scale", scale);
  registry.validate_rules();
  const std::vector<Tile*> tiles = gradients.active_tiles();
  context.quiesce();

  if (!options.check_gradients && !options.max_grad_norm && !loss_scaling_ && scale == 1) {
    apply(tiles, 1);
    return {true, NAN};
  }

  const GradientNorm norm = gradients.measure(tiles);
  const double squares =
      options.sum_over_ranks ? options.sum_over_ranks(norm.squares.value()) : norm.squares.value();
  StepResult result{std::isfinite(squares) && norm.squares.is_finite(), std::sqrt(squares) / scale};
  if (norm.non_finite_parameter)
    result.non_finite_id = context.layout.parameters[*norm.non_finite_parameter].id;
  if (result.applied) {
    const double clip =
        std::min(1.0, options.max_grad_norm.value_or(INFINITY) / (result.grad_norm + 1e-6));
    apply(tiles, static_cast<float>(clip / scale));
  } else {
    gradients.clear();
    adjust_loss_scale(true);
  }
  return result;
}

void Trainer::apply(const std::vector<Tile*>& tiles, float gradient_scale) {
  const bool checkpoint_is_near = checkpoint_interval_ <= longest_write_through_interval &&
                                  steps_this_run_ - last_checkpoint_ < checkpoint_interval_;
  Update update(context, cache, registry.rules(), tiles,
                {steps_this_run_, gradient_scale, checkpoint_is_near});

  irreversibly([&] {
    const auto start = std::chrono::steady_clock::now();
    const auto active_before = context.engine.workers.active_time();
    update.run();
    const auto active = context.engine.workers.active_time() - active_before;
    const std::chrono::duration<double> idle = std::chrono::steady_clock::now() - start - active;
    ++steps_done;
    ++steps_this_run_;
    gradients.clear();
    adjust_loss_scale(false);
    own_stats_.cache_hits += update.hits();
    own_stats_.cache_misses += update.misses();
    if (!update.uses_disk()) return;
    own_stats_.stall_seconds += std::max(idle.count(), 0.0);
    context.volume.history.publish(manifest());
  });
}

void Trainer::adjust_loss_scale(bool overflowed) {
  if (!loss_scaling_ || !loss_scale_) return;
  LossScale& scale = *loss_scale_;
  if (!overflowed && ++scale.clean_steps < loss_scaling_->growth_interval) return;
  const double factor = overflowed ? loss_scaling_->backoff : loss_scaling_->growth;
  scale = {std::clamp(scale.value * factor, least_loss_scale, greatest_loss_scale)};
}

store::Manifest Trainer::manifest() {
  store::Manifest manifest = context.tensors->settled_manifest();
  manifest.info.step = steps_done;
  add_section(manifest, context.layout, loss_scale_);
  return manifest;
}

std::vector<Tile*> Trainer::all_tiles() {
  std::vector<Tile*> tiles;
  for (Tile& tile : context.layout.tiles) tiles.push_back(&tile);
  return tiles;
}

Transfer Trainer::checkpoint(const CheckpointOptions& options) {
  require_ready();
  context.volume.history.validate(options);
  if (agreement_) agreement_->confirm_previous();
  context.quiesce();
  const std::vector<Tile*> tiles = all_tiles();
  cache.flush(tiles, {PageKind::state, PageKind::weights});
  context.sweep(tiles, [this](Tile& tile) { return save_weights(context, cache, tile); });
  if (last_checkpoint_ != never && last_checkpoint_ != steps_this_run_) {
    checkpoint_interval_ = steps_this_run_ - last_checkpoint_;
  }
  last_checkpoint_ = steps_this_run_;
  if (agreement_) return agreement_->checkpoint(manifest(), options);
  return context.volume.history.checkpoint(manifest(), options);
}

SavedState Trainer::checked_section(const store::Manifest& manifest) const {
  SavedState saved = read_section(manifest);
  require_same_layout(saved.layout, context.layout);
  for (const Tile& tile : saved.layout.tiles) {
    try {
      context.require_room_for(tile);
    } catch (const Error& error) {
      throw saved.layout.about(tile, error);
    }
  }
  return saved;
}

Resumed Trainer::restore(const store::Manifest& manifest, SavedState saved) {
  irreversibly([&] {
    gradients.clear();
    cache.forget();
    take_over(std::move(saved.layout), context.layout);
    context.sweep(all_tiles(),
                  [this](Tile& tile) { return restore_weights(context, cache, tile); });
  });
  steps_done = manifest.info.step;
  if (loss_scale_ && saved.loss_scale) loss_scale_ = saved.loss_scale;
  awaits_resume_ = false;
  return {manifest.info, manifest.extra};
}

std::optional<Resumed> Trainer::resume() {
  require_sound();
  if (!awaits_resume_) return std::nullopt;
  context.quiesce();
  store::Manifest& newest = context.tensors->base;
  Resumed resumed = restore(newest, checked_section(newest));
  newest = {};
  return resumed;
}

Resumed Trainer::roll_back(const CheckpointId& checkpoint) {
  require_sound();
  context.quiesce();
  store::History& history = context.volume.history;
  store::Manifest target = history.load(checkpoint);
  // Later checkpoints go only once this one has proved to be readable.
  Resumed resumed = restore(target, checked_section(target));
  irreversibly([&] {
    history.remove_after(target.info.number);
    context.tensors->reset({.tensors = std::move(target.tensors)});
  });
  return resumed;
}

Stats Trainer::stats() const {
  Stats stats = context.tensors->stats();
  stats.stall_seconds = own_stats_.stall_seconds;
  stats.cache_hits += own_stats_.cache_hits;
  stats.cache_misses += own_stats_.cache_misses;
  return stats;
}

}  // namespace swapline::optimizer
