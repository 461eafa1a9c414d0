#include "swapper/optimizer/update.hpp"

#include <algorithm>
#include <cstring>

#include <set>

#include "aio/fail.hpp"
#include "swapper/optimizer/weights.hpp"

namespace swapline::optimizer {
namespace {

bool has_gradient(const Parameter& parameter) { return parameter.has_gradient; }

/// A clock that stands still while any worker has something to do.
std::chrono::nanoseconds idle_time(const aio::Workers& workers) {
  return std::chrono::steady_clock::now().time_since_epoch() - workers.active_time();
}

}  // namespace

/// Stored weights that only steps have written are the rounded master, so they need not be read.
bool Update::Plan::reads_weights() const {
  return !tile->format.stored || !tile->has_master || tile->weights_edited || has_idle_segment ||
         tile->state.is_blank();
}

Update::Update(Context& context, Cache& cache, std::deque<Rule> rules, Settings settings)
    : context_(context),
      cache_(cache),
      rules_(std::move(rules)),
      settings_(settings),
      scalars_(context.layout.parameters.size(), &no_scalars_),
      idle_at_start_(idle_time(context.engine.workers)) {
  context_.volume.space.check_files();
}

void Update::add(const std::vector<Tile*>& tiles, bool in_order) {
  compute_scalars(tiles);
  cache_.admit_state(tiles, settings_.step, in_order);
  std::list<Plan> plans;
  for (Tile* tile : tiles) plans.push_back(plan_for(*tile));
  reserve_space(plans);
  std::list<Schedule::Job> jobs;
  for (Plan& plan : plans) {
    jobs.push_back({plan.tile, plan.tile->has_master && !plan.has_idle_segment,
                    [this, &plan] { return update(plan); }});
  }
  plans_.splice(plans_.end(), plans);
  context_.layout.seal();
  context_.schedule.add(std::move(jobs));
}

void Update::compute_scalars(const std::vector<Tile*>& tiles) {
  auto last = distinct_scalars_.end();
  for (const Tile* tile : tiles) {
    for (const Segment& segment : tile->segments) {
      const Parameter& parameter = context_.layout.parameters[segment.parameter];
      // Tiles that are under way may be reading those that are set.
      if (!parameter.has_gradient || scalars_[segment.parameter] != &no_scalars_) continue;
      const std::pair key(parameter.group, parameter.steps);
      if (last == distinct_scalars_.end() || last->first != key) {
        last = distinct_scalars_.find(key);
        if (last == distinct_scalars_.end())
          last = distinct_scalars_.emplace(key, checked_scalars(parameter)).first;
      }
      scalars_[segment.parameter] = &last->second;
    }
  }
}

void Update::require_same_scalars(const std::deque<Rule>& rules) const {
  for (std::size_t group = 0; group < rules.size(); ++group) {
    const auto used = distinct_scalars_.lower_bound({group, 0});
    const std::uint64_t step =
        used != distinct_scalars_.end() && used->first.first == group ? used->first.second + 1 : 1;
    if (rules[group].scalars(step) == rules_[group].scalars(step)) continue;
    fail(ErrorCode::invalid_state,
         "group {}: a hyperparameter has changed since parameters began to update; set it before "
         "the backward pass",
         group);
  }
}

Update::SharedScalars Update::checked_scalars(const Parameter& parameter) const {
  const RuleScalars scalars = rules_[parameter.group].scalars(parameter.steps + 1);
  if (!std::ranges::all_of(scalars, [](float value) { return std::isfinite(value); })) {
    fail(ErrorCode::invalid_argument,
         "group {}: a hyperparameter of the rule {} is NaN, or too large for fp32", parameter.group,
         in_quotes(context_.layout.groups[parameter.group].rule));
  }
  return std::make_shared<RuleScalars>(scalars);
}

Update::Plan Update::plan_for(Tile& tile) {
  Plan plan{&tile};
  const unsigned length = context_.log_length(tile);
  const bool stays_in_memory = tile.state.memory && !(settings_.write_through && length > 1);
  const bool out_of_turn = !tile.state.extent || tile.state.dirty;
  if (tile.state_bytes() > 0 && !stays_in_memory) {
    const bool can_log = !out_of_turn && tile.log_room > 0 && tile.log.size() + 1 < length;
    plan.output = can_log ? Output::log : Output::snapshot;
    plan.next_log_room = out_of_turn ? context_.staggered_log_room(tile) : length - 1;
  }
  for (const Segment& segment : tile.segments) {
    const Parameter& parameter = context_.layout.parameters[segment.parameter];
    const bool is_lent = parameter.lent_gradient != nullptr;
    plan.has_lent_gradient |= is_lent;
    plan.has_idle_segment |= !parameter.has_gradient;
    plan.needs_gradient_array |= parameter.has_gradient && !(is_lent && parameter.place.on_host());
  }
  plan.needs_gradient_array |= plan.output == Output::log;
  uses_disk_ |= plan.output != Output::none || (tile.format.stored && !tile.weights.memory);
  may_rescale_ |= tile.format.weights == DType::f8_e4m3;
  if (tile.state.loaded) ++hits_;
  if (!tile.state.loaded && tile.state.extent) ++misses_;
  return plan;
}

void Update::reserve_space(std::list<Plan>& plans) {
  std::vector<std::pair<std::size_t, store::Reservation*>> wanted;
  for (Plan& plan : plans) {
    const Tile& tile = *plan.tile;
    if (plan.output == Output::snapshot) wanted.emplace_back(tile.state_bytes(), &plan.snapshot);
    if (plan.output == Output::log && !plan.gradient_is_on_disk()) {
      wanted.emplace_back(tile.gradient_bytes(), &plan.log);
    }
    if (tile.format.stored && !tile.weights.memory)
      wanted.emplace_back(tile.weight_bytes(), &plan.weights);
  }
  // Largest first: each size is spread over the drives by itself. In tile order a slow drive would
  // get the logs, which are read less often than snapshots, and so less than its share of the
  // reads.
  const std::multimap<std::size_t, store::Reservation*, std::greater<>> by_size(wanted.begin(),
                                                                                wanted.end());
  wanted.assign_range(by_size);
  // Last, so that the writes that will happen get the blocks that have been written before.
  for (Plan& plan : plans) {
    if (plan.output == Output::log && plan.reads_weights() && !plan.tile->state.memory) {
      wanted.emplace_back(plan.tile->state_bytes(), &plan.snapshot);
    }
  }
  std::uint64_t backlog = 0;
  for (const auto& [size, reservation] : wanted) backlog += round_up(size);
  try {
    for (const auto& [size, reservation] : wanted) {
      backlog -= round_up(size);
      *reservation = context_.volume.space.reserve(size, size, backlog);
    }
  } catch (const Error&) {
    plans.clear();
    context_.volume.space.trim();
    throw;
  }
}

void Update::finish(const std::function<void(std::span<float>)>& greatest_over_ranks) {
  context_.schedule.wait_for_all_tiles();
  const std::chrono::duration<double> idle = idle_time(context_.engine.workers) - idle_at_start_;
  stall_seconds_ = std::max(idle.count(), 0.0);
  for (Parameter& parameter : context_.layout.parameters)
    parameter.steps += parameter.has_gradient ? 1 : 0;
  for (const Plan& plan : plans_) norm_.add(plan.norm);
  if (may_rescale_ || greatest_over_ranks) rescale(greatest_over_ranks);
  plans_.clear();
}

aio::Task Update::update(Plan& plan) {
  Tile& tile = *plan.tile;
  aio::Workers& workers = context_.engine.workers;
  Workspace space(context_, cache_, tile);
  const Workspace::Needs needs{
      .state = true, .gradient = plan.needs_gradient_array, .weights = true};
  co_await space.acquire(needs);

  aio::Join inputs(workers);
  inputs.start(space.read_state());
  if (plan.reads_weights()) {
    inputs.start(space.fetch_weights(tile.state.is_blank() ? every_parameter : has_gradient));
  } else if (!tile.weights.loaded) {
    std::memset(space.weight_array(), 0, tile.weight_bytes());  // For the padding's sake.
  }
  if (plan.needs_gradient_array) inputs.start(prepare_gradient(plan, space));
  aio::trace::AsyncSpan stall("stall for inputs", space.parameter(0).id);
  co_await inputs;
  stall = {};

  if (settings_.measures) measure_gradient(plan, space);
  const bool adopted = compute(plan, space);
  if (!tile.format.stored) tile.weights.extent.reset();
  tile.weights_edited &= plan.has_idle_segment;

  aio::Join outputs(workers);
  outputs.start(save_state(plan, space, adopted));
  outputs.start(space.return_weights(has_gradient, std::move(plan.weights)));
  co_await outputs;
}

aio::Task Update::prepare_gradient(const Plan& plan, Workspace& space) {
  Tile& tile = *plan.tile;
  const bool one_lent_fills_it =
      plan.has_lent_gradient && tile.segments.front().count == tile.count;
  if (!tile.gradient.loaded && !one_lent_fills_it) {
    co_await cache_.load(tile, PageKind::gradient, space.gradient_array());
  }
  if (plan.has_lent_gradient) co_await space.gather_gradients(plan.output == Output::log);
}

void Update::measure_gradient(Plan& plan, const Workspace& space) const {
  for (std::size_t index = 0; index < plan.tile->segments.size(); ++index) {
    if (!space.parameter(index).has_gradient) continue;
    measure(*plan.tile, plan.tile->segments[index], space.gradient_of(index), plan.norm);
    if (plan.norm.squares.is_finite()) continue;
    fail_id(ErrorCode::invalid_argument, space.parameter(index).id,
            "its gradient is not finite, and other parameters may have been updated already; "
            "resume from the last checkpoint");
  }
}

/// Says whether weights had been changed from outside.
bool Update::compute(Plan& plan, Workspace& space) const {
  const aio::trace::Span span("compute", space.parameter(0).id);
  Tile& tile = *plan.tile;
  const bool compare = plan.reads_weights() && !tile.state.is_blank();
  if (tile.state.is_blank()) space.start_state();
  if (tile.format.weights == DType::f8_e4m3) plan.largest.resize(tile.segments.size());
  const bool keeps_digests = tile.has_master && context_.is_durable();
  const void* const rule = rules_[tile.format.group].address();
  const TileArithmetic arithmetic = space.arithmetic();

  bool adopted = false;
  for (std::size_t index = 0; index < tile.segments.size(); ++index) {
    Segment& segment = tile.segments[index];
    const RuleScalars* scalars = scalars_[segment.parameter]->get();
    if (scalars == nullptr) {
      arithmetic.replay(index);
      continue;
    }
    std::byte* const weights = space.weights_of(index);
    const Parameter& parameter = space.parameter(index);
    const std::uint64_t seed =
        (parameter.steps << 4U) + ((parameter.first + parameter.count) << 40U);
    const SegmentOutcome outcome = arithmetic.replay_and_update(
        index, {rule, scalars, space.gradient_of(index), settings_.gradient_scale, weights,
                parameter.scale, compare, seed});
    adopted |= outcome.adopted;
    if (!plan.largest.empty()) plan.largest[index] = outcome.largest;
    if (keeps_digests) segment.digest = space.digest_of(index, weights);
  }
  return adopted;
}

aio::Task Update::save_state(Plan& plan, Workspace& space, bool adopted) {
  Tile& tile = *plan.tile;
  store::Space& disk = context_.volume.space;
  tile.state.loaded = static_cast<bool>(tile.state.memory);
  // The log cannot reproduce an edit from outside.
  if (plan.output == Output::log && adopted) {
    plan.output = tile.state.memory ? Output::none : Output::snapshot;
    plan.next_log_room = tile.log_room - 1;  // It keeps its turn.
  }
  tile.state.dirty = tile.state.loaded && plan.output == Output::none;

  if (plan.output == Output::snapshot) {
    co_await disk.write(std::move(plan.snapshot), space.state(), tile.state_bytes(),
                        tile.state.extent);
    tile.log.clear();
    tile.log_room = plan.next_log_room;
  } else if (plan.output == Output::log) {
    LogEntry entry{tile.gradient.extent, settings_.gradient_scale};
    entry.scalars.reserve(tile.segments.size());
    for (const Segment& segment : tile.segments)
      entry.scalars.push_back(*scalars_[segment.parameter]);
    if (plan.log) {
      co_await disk.write(std::move(plan.log), space.gradient_array(), tile.gradient_bytes(),
                          entry.gradient);
    }
    tile.log.push_back(std::move(entry));
    tile.log_room -= 1;
  }
}

/// Gives f8_e4m3 weights that have left their range a new scale, and rounds them again with it.
void Update::rescale(const std::function<void(std::span<float>)>& greatest_over_ranks) {
  std::vector<std::size_t> scaled;
  for (std::size_t index = 0; index < context_.layout.parameters.size(); ++index) {
    if (context_.layout.parameters[index].dtype == DType::f8_e4m3) scaled.push_back(index);
  }
  std::vector<float> largest(scaled.size());
  for (const Plan& plan : plans_) {
    for (std::size_t index = 0; index < plan.largest.size(); ++index) {
      float& so_far =
          largest[std::ranges::lower_bound(scaled, plan.tile->segments[index].parameter) -
                  scaled.begin()];
      so_far = std::max(so_far, plan.largest[index]);
    }
  }
  plans_.clear();
  if (greatest_over_ranks) greatest_over_ranks(largest);
  std::set<const Parameter*> changed;
  std::set<Tile*> tiles;
  for (std::size_t index = 0; index < scaled.size(); ++index) {
    Parameter& parameter = context_.layout.parameters[scaled[index]];
    const float scale = fitting_scale(parameter.scale, largest[index]);
    if (std::exchange(parameter.scale, scale) == scale) continue;
    changed.insert(&parameter);
    for (const SegmentRef& segment : parameter.segments) tiles.insert(segment.tile);
  }
  context_.sweep({tiles.begin(), tiles.end()}, [&](Tile& tile) {
    return round_masters(context_, cache_, tile,
                         [&](const Parameter& one) { return changed.contains(&one); });
  });
}

}  // namespace swapline::optimizer
