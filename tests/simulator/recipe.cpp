#include <algorithm>
#include <array>

#include "tests/simulator/training.hpp"

namespace swapline::simulator {
namespace {

constexpr std::uint64_t rule_count = 8;

Bytes invent_values(std::size_t count, DType dtype, Dice& dice) {
  return testing::narrowed(testing::random_floats(count, dice.seed()), dtype);
}

class RamOracle final : public Oracle {
 public:
  explicit RamOracle(const Recipe& recipe) : recipe_(recipe) {
    for (const Recipe::Parameter& parameter : recipe.parameters) ram_.push_back(parameter.initial);
  }

  void take(const Turn& turn) override {
    if (turn.edit) std::ranges::copy(turn.edit->values, ram_[turn.edit->parameter].weights.begin());
    if (!turn.note.empty()) note_ = turn.note;
    if (turn.rules.empty()) return;
    for (const Turn::Piece& piece : turn.gradients) {
      RamParameter& parameter = ram_[piece.parameter];
      parameter.accumulate(piece.values, parameter.gradient_dtype, piece.first);
    }
    testing::step_in_ram(ram_, turn.rules, turn.options);
    ++steps_;
  }

  Values values() override {
    Values values = {{"the note", note_}, {"the step", Bytes(steps_)}};
    for (std::size_t index = 0; index < ram_.size(); ++index) {
      const RamParameter& parameter = ram_[index];
      const std::string& id = recipe_.parameters[index].id;
      describe(values, id, parameter.weights, parameter.steps, parameter.scale);
      if (parameter.steps == 0) continue;
      if (parameter.dtype != DType::f32) values["master of " + id] = bytes_in(parameter.master);
      auto field = parameter.fields.begin();
      for (const std::string_view name :
           make_rule(recipe_.rule_kinds[parameter.group], 0).kernel().fields) {
        values[fmt::format("{} of {}", name, id)] = bytes_in(*field++);
      }
    }
    return values;
  }

  const Bytes& callers_weights(std::size_t parameter) const override {
    return ram_[parameter].weights;
  }

 private:
  const Recipe& recipe_;
  std::vector<RamParameter> ram_;
  Bytes note_;
  std::uint64_t steps_ = 0;
};

}  // namespace

Rule make_rule(std::uint64_t kind, double lr) {
  const std::array<Rule, rule_count> rules = {
      AdamW{.lr = lr},
      AdamW{.lr = lr, .amsgrad = true},
      Adam{.lr = lr, .weight_decay = 0.1},
      Adam{.lr = lr, .amsgrad = true},
      Sgd{.lr = lr, .weight_decay = 0.1},
      Sgd{.lr = lr, .momentum = 0.9},
      Adagrad{.lr = lr, .lr_decay = 0.1},
      Lion{.lr = lr, .weight_decay = 0.1},
  };
  return rules.at(kind);
}

Recipe::Recipe(std::uint64_t seed) {
  Dice dice(seed);
  tile_elements = dice.pick({1024, 2048, 4096});
  state = dice.one_in(4) ? StateKind::compact : StateKind::exact;
  for (auto left = dice.between(1, 2); left > 0; --left)
    rule_kinds.push_back(dice.below(rule_count));
  for (auto left = dice.between(1, 5); left > 0; --left) {
    // Many are like the one before, so that they share tiles.
    RamParameter ram =
        !parameters.empty() && dice.one_in(2)
            ? parameters.back().initial
            : RamParameter{
                  dice.pick({DType::bf16, DType::bf16, DType::f16, DType::f32, DType::f8_e4m3}),
                  dice.pick({DType::bf16, DType::f16, DType::f32}),
                  0,
                  dice.below(rule_kinds.size()),
                  {}};
    ram.count = dice.between(1, dice.pick({40, 900, 5000}));
    ram.weights = invent_values(ram.count, ram.dtype, dice);
    parameters.push_back(
        {fmt::format("p{}", parameters.size()), dice.one_in(3), dice.one_in(4), std::move(ram)});
  }
}

Turn::Turn(const Recipe& recipe, std::uint64_t seed) {
  Dice dice(seed);
  if (dice.one_in(10)) {
    const std::size_t index = dice.below(recipe.parameters.size());
    const RamParameter& ram = recipe.parameters[index].initial;
    edit = {index, invent_values(dice.between(1, ram.count), ram.dtype, dice)};
    return;
  }
  if (dice.one_in(12)) {
    note = invent_values(dice.between(1, 2000), DType::f32, dice);
    return;
  }
  for (const std::uint64_t kind : recipe.rule_kinds)
    rules.push_back(make_rule(kind, 0.003 * static_cast<double>(dice.between(1, 9))));
  if (dice.one_in(2)) options.max_grad_norm = 1;
  for (std::size_t index = 0; index < recipe.parameters.size(); ++index) {
    const RamParameter& ram = recipe.parameters[index].initial;
    const bool lent = dice.one_in(2);
    for (auto left = dice.one_in(6) ? 0 : dice.between(1, lent ? 1 : 3); left > 0; --left) {
      const std::uint64_t first = lent || dice.one_in(2) ? 0 : dice.below(ram.count);
      gradients.push_back(
          {index, invent_values(ram.count - first, ram.gradient_dtype, dice), first, lent});
    }
  }
}

std::unique_ptr<Oracle> make_ram_oracle(const Recipe& recipe) {
  return std::make_unique<RamOracle>(recipe);
}

void describe(Values& values, const std::string& id, const Bytes& weights, std::uint64_t steps,
              float scale) {
  values["the weights of " + id] = weights;
  values["the steps or the scale of " + id] = bytes_in({static_cast<float>(steps), scale});
}

Bytes bytes_in(const std::vector<float>& values) {
  const auto* first = reinterpret_cast<const std::uint8_t*>(values.data());
  return {first, first + values.size() * sizeof(float)};
}

}  // namespace swapline::simulator
