#include <algorithm>
#include <cmath>
#include <deque>

#include "tests/optimizer/reference.hpp"
#include "tests/simulator/dice.hpp"
#include "tests/simulator/workload.hpp"

namespace swapline::simulator {
namespace {

using namespace swapline::testing;

constexpr std::uint64_t rule_count = 8;
constexpr std::uint64_t ballast_count = 2_MiB / sizeof(float);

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

Bytes invent_values(std::size_t count, DType dtype, Dice& dice) {
  return narrowed(random_floats(count, dice.seed()), dtype);
}

ConstTensorView view_as(const Bytes& bytes, DType dtype) {
  return {bytes.data(), dtype, {bytes.size() / bytes_of(dtype, 1)}};
}

class TrainingWorkload final : public Workload {
 public:
  explicit TrainingWorkload(std::uint64_t seed) {
    Dice dice(seed);
    tile_elements_ = dice.pick({1024, 2048, 4096});
    for (auto left = dice.between(1, 2); left > 0; --left)
      rule_kinds_.push_back(dice.below(rule_count));
    for (auto left = dice.between(1, 5); left > 0; --left) invent_parameter(dice);
  }

  std::string open(const StoreOptions& options, std::uint64_t seed) override {
    Dice dice(seed);
    swapper_.emplace(SwapperOptions{.paths = options.paths,
                                    .memory = options.memory,
                                    .durable = true,
                                    .keep = options.keep,
                                    .io = options.io,
                                    .tile_elements = tile_elements_,
                                    .log_length = dice.pick({0U, 1U, 2U, 3U, 5U})},
                     make_rule(rule_kinds_[0], 0));
    for (std::size_t group = 1; group < rule_kinds_.size(); ++group)
      swapper_->add_group(make_rule(rule_kinds_[group], 0));
    swapper_->declare("ballast", DType::f32, {ballast_count});
    for (std::size_t index = 0; index < initial_.size(); ++index) add(index);
    const std::optional<Resumed> resumed = swapper_->resume();
    if (!dice.one_in(4)) leave_cache_room(dice.pick({0_KiB, 0_KiB, 40_KiB}));
    if (resumed) return resumed->extra;
    for (std::size_t index = 0; index < initial_.size(); ++index)
      write_weights(index, initial_[index].weights);
    return "";
  }
  void close() override { swapper_->close(); }
  void abandon() override { swapper_.reset(); }
  bool commits_on_close() const override { return false; }

  void take_turn(std::uint64_t seed) override {
    Model next = model_;
    play(seed, next, &*swapper_);
    model_ = std::move(next);
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      if (!slots_[index].stored) compare_weights(index);
    }
  }

  bool can_go_on() override {
    try {
      swapper_->clear_gradients();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  void rewind(const Story& story) override {
    model_ = {initial_};
    for (const std::uint64_t seed : story) play(seed, model_, nullptr);
  }

  void compare() override {
    check(swapper_->steps_done() == model_.steps, "the step is {} instead of {}",
          swapper_->steps_done(), model_.steps);
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      compare_weights(index);
      compare_state(slots_[index].id, model_.parameters[index]);
    }
    Tensors& tensors = swapper_->tensors();
    check((tensors.contains("note") ? get(tensors, "note") : Bytes()) == model_.note,
          "the tensor beside the optimizer is wrong");
  }

  Transfer checkpoint(const CheckpointOptions& options) override {
    return swapper_->checkpoint(options);
  }
  std::vector<CheckpointInfo> checkpoints() override { return swapper_->checkpoints(); }
  std::string roll_back(std::uint64_t number) override { return swapper_->roll_back(number).extra; }
  void delete_checkpoint(std::uint64_t number) override { swapper_->delete_checkpoint(number); }

 private:
  struct Model {
    std::vector<RamParameter> parameters;
    Bytes note{};
    std::uint64_t steps = 0;
  };

  struct Slot {
    std::string id;
    bool stored;
    bool flat;
    Bytes weights{};
  };

  void invent_parameter(Dice& dice) {
    RamParameter parameter =
        !initial_.empty() && dice.one_in(2)
            ? initial_.back()
            : RamParameter{
                  dice.pick({DType::bf16, DType::bf16, DType::f16, DType::f32, DType::f8_e4m3}),
                  dice.pick({DType::bf16, DType::f16, DType::f32}),
                  0,
                  dice.below(rule_kinds_.size()),
                  {}};
    parameter.count = dice.between(1, dice.pick({40, 900, 5000}));
    parameter.weights = invent_values(parameter.count, parameter.dtype, dice);
    slots_.push_back({fmt::format("p{}", slots_.size()), dice.one_in(3), dice.one_in(4)});
    initial_.push_back(std::move(parameter));
  }

  void add(std::size_t index) {
    const RamParameter& parameter = initial_[index];
    Slot& slot = slots_[index];
    slot.weights.assign(parameter.weights.size(), 0x11);
    const TensorView view{
        slot.stored ? nullptr : slot.weights.data(), parameter.dtype, {parameter.count}};
    const ParameterOptions options{.group = parameter.group,
                                   .gradient_type = parameter.gradient_dtype};
    if (slot.flat) {
      const FlatMember member{
          .weights = view, .id = slot.id, .gradient_type = parameter.gradient_dtype};
      swapper_->add_flat_partition(parameter.group, {&member, 1});
    } else if (slot.stored) {
      swapper_->declare(slot.id, view.dtype, view.shape, options);
    } else {
      swapper_->add(slot.id, view, options);
    }
  }

  /// Even the least budget would cache these models. A gradient keeps its room when it is cleared.
  void leave_cache_room(std::uint64_t room) {
    static const std::vector<float> zeros(ballast_count);
    swapper_->accumulate_gradient("ballast", {zeros.data(), DType::f32, {1}});
    const Stats stats = swapper_->stats();
    const std::uint64_t free = stats.memory_budget / 2 - stats.memory_in_use;
    const std::uint64_t count = tile_elements_ + (free - std::min(free, room)) / sizeof(float);
    swapper_->accumulate_gradient("ballast", {zeros.data(), DType::f32, {count}});
    swapper_->clear_gradients();
  }

  void write_weights(std::size_t index, const Bytes& values) {
    Slot& slot = slots_[index];
    if (slot.stored) return swapper_->write_weights(slot.id, view_as(values, initial_[index].dtype));
    std::ranges::copy(values, slot.weights.begin());
  }

  void play(std::uint64_t seed, Model& model, OptimizerSwapper* swapper) {
    Dice dice(seed);
    if (dice.one_in(10)) {
      const std::size_t index = dice.below(slots_.size());
      RamParameter& parameter = model.parameters[index];
      const Bytes edit = invent_values(dice.between(1, parameter.count), parameter.dtype, dice);
      std::ranges::copy(edit, parameter.weights.begin());
      if (swapper != nullptr) write_weights(index, edit);
    } else if (dice.one_in(12)) {
      model.note = invent_values(dice.between(1, 2000), DType::f32, dice);
      if (swapper != nullptr) put(swapper->tensors(), "note", model.note);
    } else {
      step(dice, model, swapper);
    }
  }

  void step(Dice& dice, Model& model, OptimizerSwapper* swapper) {
    std::vector<Rule> rules;
    for (const std::uint64_t kind : rule_kinds_) {
      rules.push_back(make_rule(kind, 0.003 * static_cast<double>(dice.between(1, 9))));
      if (swapper != nullptr) swapper->rule_of(rules.size() - 1) = rules.back();
    }
    lent_.clear();
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      if (!dice.one_in(6)) deliver(slots_[index].id, model.parameters[index], dice, swapper);
    }
    const StepOptions options{.max_grad_norm = dice.pick<std::optional<double>>({{}, 1.0})};
    const StepResult expected = step_in_ram(model.parameters, rules, options);
    ++model.steps;
    if (swapper == nullptr) return;
    const StepResult result = swapper->step(options);
    check(result.applied && result.grad_norm == expected.grad_norm, "the gradient norm is wrong");
  }

  void deliver(const std::string& id, RamParameter& parameter, Dice& dice,
               OptimizerSwapper* swapper) {
    const DType type = parameter.gradient_dtype;
    if (dice.one_in(2)) {
      parameter.gradient = lent_.emplace_back(invent_values(parameter.count, type, dice));
      if (swapper != nullptr) swapper->set_gradient(id, view_as(lent_.back(), type));
      return;
    }
    for (auto left = dice.between(1, 3); left > 0; --left) {
      const std::uint64_t first = dice.one_in(2) ? 0 : dice.below(parameter.count);
      const Bytes piece = invent_values(parameter.count - first, type, dice);
      parameter.accumulate(piece, type, first);
      if (swapper != nullptr) swapper->accumulate_gradient(id, view_as(piece, type), first);
    }
  }

  void compare_weights(std::size_t index) {
    const RamParameter& expected = model_.parameters[index];
    Slot& slot = slots_[index];
    if (slot.stored)
      swapper_->read_weights(slot.id, {slot.weights.data(), expected.dtype, {expected.count}}).wait();
    check(slot.weights == expected.weights, "the weights of {} are wrong", slot.id);
  }

  void compare_state(const std::string& id, const RamParameter& expected) {
    const SwapInfo info = swapper_->info(id);
    check(info.steps == expected.steps && info.scale == expected.scale,
          "the steps or the scale of {} are wrong", id);
    if (expected.steps == 0) return;
    auto field = expected.fields.begin();
    for (const std::string& name : info.fields) {
      check(same(state_of(*swapper_, id, name), name == "master" ? expected.master : *field++),
            "{} of {} is wrong", name, id);
    }
  }

  std::uint64_t tile_elements_;
  std::vector<std::uint64_t> rule_kinds_;
  std::vector<RamParameter> initial_;
  std::vector<Slot> slots_;
  Model model_;
  std::deque<Bytes> lent_;
  std::optional<OptimizerSwapper> swapper_;
};

}  // namespace

std::unique_ptr<Workload> make_training_workload(std::uint64_t seed) {
  return std::make_unique<TrainingWorkload>(seed);
}

}  // namespace swapline::simulator
