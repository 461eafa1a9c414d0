#include "swapper/optimizer/trainer.hpp"

#include <algorithm>

#include <cmath>

#include "aio/fail.hpp"
#include "swapper/optimizer/workspace.hpp"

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

bool has_started(const Layout& layout, const Tile& tile) {
  // A new scale may change f8_e4m3 weights a second time, at the end of the step.
  return tile.format.weights != DType::f8_e4m3 &&
         std::ranges::all_of(tile.segments, [&](const Segment& segment) {
           return layout.parameters[segment.parameter].update_started;
         });
}

aio::Task load_state(Context& context, Cache& cache, Tile& tile) {
  Workspace space(context, cache, tile);
  const Workspace::Needs needs{};
  co_await space.open_state(needs);
  tile.state.loaded = true;
}

aio::Task load_states(Context& context, Cache& cache, std::vector<Tile*> tiles) {
  const auto job = [&](std::size_t index) {
    return naming_tile(context.layout, *tiles[index], load_state(context, cache, *tiles[index]));
  };
  co_await context.engine.workers.enter();
  co_await context.engine.workers.for_each(tiles.size(), lanes_of(context.engine), job);
}

}  // namespace

Trainer::Trainer(const SwapperOptions& options, Rule rule)
    : context(checked(options, rule)),
      cache(context),
      registry(context),
      gradients(context, cache),
      loss_scaling_(options.loss_scaling) {
  if (const std::optional<Ranks> ranks = agreeing_ranks(options)) {
    agreement_.emplace(*ranks, store::checked_paths(options.paths), *context.tensors);
  }
  awaits_resume_ = has_section(context.tensors->base) || (agreement_ && agreement_->to_share_out());
  if (loss_scaling_) loss_scale_ = LossScale{loss_scaling_->initial};
  registry.add_group(std::move(rule));
}

Trainer::~Trainer() {
  context.schedule.drain();
  context.engine.operations.drain();
}

void Trainer::settle() {
  if (std::exchange(background_, Background::idle) != Background::idle) context.schedule.drain();
}

void Trainer::end_prefetches() {
  if (std::exchange(is_prefetching_, false)) context.engine.operations.drain();
}

void Trainer::require_no_open_step() const {
  if (open_update_)
    fail(ErrorCode::invalid_state, "parameters have begun to update, so step must come first");
}

void Trainer::require_sound() {
  if (failure_) std::rethrow_exception(failure_);
  context.schedule.rethrow_failure();
  context.tensors->check();
}

void Trainer::require_ready() {
  require_sound();
  if (!awaits_resume_) return;
  throw file_error(ErrorCode::invalid_state, context.volume.drives.home(),
                   "holds a checkpoint: register the parameters, and then call resume()");
}

std::shared_ptr<Update> Trainer::new_update(float gradient_scale, bool measures) {
  const bool checkpoint_is_near = checkpoint_interval_ <= longest_write_through_interval &&
                                  steps_this_run_ - last_checkpoint_ < checkpoint_interval_;
  return std::make_shared<Update>(
      context, cache, registry.rules(),
      Update::Settings{steps_this_run_, gradient_scale, checkpoint_is_near, measures});
}

void Trainer::start_update(ParameterRange range) {
  const aio::IeeeScope ieee;
  if (loss_scaling_)
    fail(ErrorCode::invalid_state, "with loss scaling, no update can start before the step");
  if (!open_update_) registry.validate_rules();
  gradients.require_complete();
  context.quiesce();
  const std::shared_ptr<Update> update = open_update_ ? open_update_ : new_update(1, true);
  std::vector<Tile*> tiles = context.layout.tiles_of(range);
  std::erase_if(tiles, [this](const Tile* tile) {
    return has_started(context.layout, *tile) || !gradients.has_any(*tile);
  });
  std::vector<Parameter*> marked;
  for (Parameter& parameter : context.layout[range]) {
    if (!std::exchange(parameter.update_started, true)) marked.push_back(&parameter);
  }
  std::erase_if(tiles, [this](const Tile* tile) { return !has_started(context.layout, *tile); });
  try {
    cache.recall_spares(tiles);
    update->add(tiles, true);
  } catch (...) {
    for (Parameter* parameter : marked) parameter->update_started = false;
    throw;
  }
  open_update_ = update;
}

StepResult Trainer::step(const StepOptions& options) {
  const aio::trace::Span span("step");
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

  if (open_update_) return end_open_step(tiles, options);
  if (!options.check_gradients && !options.max_grad_norm && !loss_scaling_ && scale == 1) {
    apply(tiles, 1, options);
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
    apply(tiles, static_cast<float>(clip / scale), options);
  } else {
    gradients.clear();
    adjust_loss_scale(true);
  }
  return result;
}

StepResult Trainer::end_open_step(std::vector<Tile*> tiles, const StepOptions& options) {
  if (options.max_grad_norm || options.loss_scale != 1) {
    fail(ErrorCode::invalid_argument,
         "parameters have begun to update, so this step can neither clip nor unscale");
  }
  open_update_->require_same_scalars(registry.rules());
  std::erase_if(tiles, [this](const Tile* tile) { return has_started(context.layout, *tile); });
  open_update_->add(tiles, true);
  const std::shared_ptr<Update> update = std::move(open_update_);
  conclude(update, options);
  if (options.overlap) return {true, NAN};
  const double squares = update->norm().squares.value();
  return {true, std::sqrt(options.sum_over_ranks ? options.sum_over_ranks(squares) : squares)};
}

void Trainer::apply(std::vector<Tile*> tiles, float gradient_scale, const StepOptions& options) {
  if (options.overlap) {
    for (Tile* tile : tiles) tile->turn = std::min(tile->turn, next_turn_++);  // The rest go last.
    std::ranges::sort(tiles, {}, &Tile::turn);
  }
  const std::shared_ptr<Update> update = new_update(gradient_scale, false);
  update->add(tiles, options.overlap);
  conclude(update, options);
}

void Trainer::conclude(const std::shared_ptr<Update>& update, const StepOptions& options) {
  const bool overlaps = options.overlap && !update->may_rescale() && !options.greatest_over_ranks;
  if (!overlaps) irreversibly([&] { update->finish(options.greatest_over_ranks); });
  ++steps_done;
  ++steps_this_run_;
  adjust_loss_scale(false);
  hits_ += update->hits();
  misses_ += update->misses();
  for (Tile& tile : context.layout.tiles) tile.turn = never;
  if (!overlaps) return irreversibly([&] { publish_step(*update); });
  background_ = Background::update;
  context.schedule.in_background([this, update] {
    update->finish({});
    publish_step(*update);
  });
}

void Trainer::publish_step(const Update& update) {
  gradients.clear();
  if (!update.uses_disk()) return;
  stall_seconds_ += update.stall_seconds();
  const std::lock_guard lock(context.tensors->history_mutex);
  store::Manifest manifest;
  manifest.tensors = context.tensors->catalog.written();
  describe_run(manifest);
  context.volume.history.publish(std::move(manifest));
}

void Trainer::wait_for(ParameterRange range) {
  const std::vector<Tile*> tiles = context.layout.tiles_of(range);
  for (Tile* tile : tiles) tile->turn = std::min(tile->turn, next_turn_++);
  context.schedule.wait_for(tiles);
}

void Trainer::prefetch_state(ParameterRange range) {
  if (open_update_) return;
  std::vector<Tile*> tiles = context.layout.tiles_of(range);
  std::erase_if(tiles, [](const Tile* tile) { return static_cast<bool>(tile->state.memory); });
  cache.admit_state(tiles, steps_this_run_, true);
  std::erase_if(tiles, [](const Tile* tile) { return !tile->state.memory || !tile->state.extent; });
  if (tiles.empty()) return;
  context.engine.operations.launch(load_states(context, cache, std::move(tiles))).detach();
  is_prefetching_ = true;
}

void Trainer::adjust_loss_scale(bool overflowed) {
  if (!loss_scaling_ || !loss_scale_) return;
  LossScale& scale = *loss_scale_;
  if (!overflowed && ++scale.clean_steps < loss_scaling_->growth_interval) return;
  const double factor = overflowed ? loss_scaling_->backoff : loss_scaling_->growth;
  scale = {std::clamp(scale.value * factor, least_loss_scale, greatest_loss_scale)};
}

void Trainer::describe_run(store::Manifest& manifest) const {
  manifest.info.step = steps_done;
  add_section(manifest, context.layout, loss_scale_);
}

Stats Trainer::stats() const {
  Stats stats = context.tensors->stats();
  stats.stall_seconds = stall_seconds_;
  stats.cache_hits += hits_;
  stats.cache_misses += misses_;
  return stats;
}

}  // namespace swapline::optimizer
