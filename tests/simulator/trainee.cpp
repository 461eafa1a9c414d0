#include <algorithm>

#include "tests/simulator/training.hpp"

namespace swapline::simulator {
namespace {

constexpr std::uint64_t ballast_count = 2_MiB / sizeof(float);

ConstTensorView view_as(const Bytes& bytes, DType dtype) {
  return {bytes.data(), dtype, {bytes.size() / bytes_of(dtype, 1)}};
}

}  // namespace

Trainee::Trainee(const Recipe& recipe, const StoreOptions& options,
                 std::optional<std::uint64_t> seed)
    : recipe_(recipe), dice_(seed), weights_(recipe.parameters.size()) {
  swapper_.emplace(SwapperOptions{.paths = options.paths,
                                  .memory = options.memory,
                                  .durable = options.durable,
                                  .keep = options.keep,
                                  .io = options.io,
                                  .tile_elements = recipe.tile_elements,
                                  .log_length = dice_ ? dice_->pick({0U, 1U, 2U, 3U, 5U}) : 0,
                                  .state = recipe.state},
                   make_rule(recipe.rule_kinds[0], 0));
  for (std::size_t group = 1; group < recipe.rule_kinds.size(); ++group)
    swapper_->add_group(make_rule(recipe.rule_kinds[group], 0));
  if (dice_) swapper_->declare("ballast", DType::f32, {ballast_count});
  for (std::size_t index = 0; index < weights_.size(); ++index) add(index);
  const std::optional<Resumed> resumed = swapper_->resume();
  if (dice_ && !dice_->one_in(4)) leave_cache_room(dice_->pick({0_KiB, 0_KiB, 40_KiB}));
  if (resumed) extra_ = resumed->extra;
  for (std::size_t index = 0; index < weights_.size() && !resumed; ++index)
    write_weights(index, recipe.parameters[index].initial.weights);
}

void Trainee::add(std::size_t index) {
  const auto& [id, stored, flat, ram] = recipe_.parameters[index];
  weights_[index].assign(ram.weights.size(), 0x11);
  const TensorView view{stored ? nullptr : weights_[index].data(), ram.dtype, {ram.count}};
  const ParameterOptions options{.group = ram.group, .gradient_type = ram.gradient_dtype};
  if (flat) {
    const FlatMember member{.weights = view, .id = id, .gradient_type = ram.gradient_dtype};
    swapper_->add_flat_partition(ram.group, {&member, 1});
  } else if (stored) {
    swapper_->declare(id, view.dtype, view.shape, options);
  } else {
    swapper_->add(id, view, options);
  }
}

/// Even the least budget would cache these models. A gradient keeps its room when it is cleared.
void Trainee::leave_cache_room(std::uint64_t room) {
  static const std::vector<float> zeros(ballast_count);
  swapper_->accumulate_gradient("ballast", {zeros.data(), DType::f32, {1}});
  const Stats stats = swapper_->stats();
  const std::uint64_t free = stats.memory_budget / 2 - stats.memory_in_use;
  const std::uint64_t count = recipe_.tile_elements + (free - std::min(free, room)) / sizeof(float);
  swapper_->accumulate_gradient("ballast", {zeros.data(), DType::f32, {count}});
  swapper_->clear_gradients();
}

void Trainee::write_weights(std::size_t index, const Bytes& values) {
  const Recipe::Parameter& parameter = recipe_.parameters[index];
  if (parameter.stored)
    return swapper_->write_weights(parameter.id, view_as(values, parameter.initial.dtype));
  swapper_->wait_for(parameter.id);
  std::ranges::copy(values, weights_[index].begin());
}

void Trainee::take(const Turn& turn) {
  if (turn.edit) write_weights(turn.edit->parameter, turn.edit->values);
  if (!turn.note.empty()) testing::put(swapper_->tensors(), "note", turn.note);
  if (!turn.rules.empty()) step(turn);
}

void Trainee::step(const Turn& turn) {
  for (std::size_t group = 0; group < turn.rules.size(); ++group)
    swapper_->rule_of(group) = turn.rules[group];
  const bool starts_early = !turn.options.max_grad_norm && sometimes(4);
  const std::vector<Turn::Piece>& pieces = gradients_.emplace_back(turn.gradients);
  for (auto piece = pieces.begin(); piece != pieces.end(); ++piece) {
    const Recipe::Parameter& parameter = recipe_.parameters[piece->parameter];
    const ConstTensorView view = view_as(piece->values, parameter.initial.gradient_dtype);
    if (sometimes(10)) swapper_->prefetch_state(parameter.id);
    piece->lent ? swapper_->set_gradient(parameter.id, view)
                : swapper_->accumulate_gradient(parameter.id, view, piece->first);
    const bool is_final = piece + 1 == pieces.end() || piece[1].parameter != piece->parameter;
    if (starts_early && is_final) swapper_->start_update(parameter.id);
  }
  StepOptions options = turn.options;
  options.overlap = sometimes(2);
  check(swapper_->step(options).applied, "a step with finite gradients was skipped");
}

Values Trainee::values() {
  Values values = {{"the step", Bytes(swapper_->steps_done())}};
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    const auto& [id, stored, flat, ram] = recipe_.parameters[index];
    stored ? swapper_->read_weights(id, {weights_[index].data(), ram.dtype, {ram.count}}).wait()
           : swapper_->wait_for(id);
  }
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    const SwapInfo info = swapper_->info(recipe_.parameters[index].id);
    describe(values, info.id, weights_[index], info.steps, info.scale);
    for (const std::string& field : info.steps > 0 ? info.fields : std::vector<std::string>())
      values[field + " of " + info.id] = bytes_in(testing::state_of(*swapper_, info.id, field));
  }
  Tensors& tensors = swapper_->tensors();
  values["the note"] = tensors.contains("note") ? testing::get(tensors, "note") : Bytes();
  return values;
}

}  // namespace swapline::simulator
