// The central promise: whatever the settings and the schedule, the bits are those of a run in RAM.

#include <cmath>
#include <deque>

#include "swapper/rules/vector_target.hpp"
#include "tests/optimizer/custom_rules.hpp"
#include "tests/optimizer/reference.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/property.hpp"

namespace swapline::testing {
namespace {

/// Makes a rule of one kind with any learning rate.
using RuleMaker = std::function<Rule(double lr)>;

RuleMaker pick_rule() {
  const bool flag = one_in(2);
  const bool maximize = one_in(4);
  return pick<RuleMaker>({
      [=](double lr) { return AdamW{.lr = lr, .weight_decay = 0.1, .maximize = maximize}; },
      [=](double lr) { return AdamW{.lr = lr, .amsgrad = flag}; },
      [=](double lr) {
        return Adam{.lr = lr, .weight_decay = 0.1, .amsgrad = flag, .maximize = maximize};
      },
      [=](double lr) { return Sgd{.lr = lr, .weight_decay = 0.1, .maximize = maximize}; },
      [=](double lr) {
        return Sgd{.lr = lr, .momentum = 0.9, .dampening = flag ? 0 : 0.1, .nesterov = flag};
      },
      [=](double lr) {
        return Adagrad{.lr = lr, .lr_decay = 0.1, .initial_accumulator_value = 0.1};
      },
      [=](double lr) { return Lion{.lr = lr, .weight_decay = 0.1, .maximize = maximize}; },
      [](double lr) { return RmsProp{lr}; },
      [](double lr) { return ImpureRule{lr}; },
  });
}

/// Memory of the application's, on the host or on a GPU.
class Memory {
 public:
  Memory(Gpu* gpu, const Bytes& bytes) : gpu_(gpu), host_(bytes) {
    if (gpu_ != nullptr && !bytes.empty()) device_ = gpu_->runtime()->allocate(0, bytes.size());
    set(bytes);
  }

  void set(const Bytes& bytes) {
    std::ranges::copy(bytes, host_.begin());
    if (device_) gpu_->runtime()->copy_now(0, device_.get(), host_.data(), host_.size());
  }

  const Bytes& get() {
    if (device_) gpu_->runtime()->copy_now(0, host_.data(), device_.get(), host_.size());
    return host_;
  }

  TensorView view(DType dtype) {
    const Shape shape = {host_.size() / bytes_of(dtype, 1)};
    return device_ ? TensorView{device_.get(), dtype, shape, Place::cuda()}
                   : TensorView{host_.data(), dtype, shape};
  }

 private:
  Gpu* gpu_;
  Bytes host_;
  std::shared_ptr<std::byte> device_;
};

class Schedule {
 public:
  Schedule(Gpu* gpu, IoOptions io) : gpu_(gpu), io_(std::move(io)) {
    for (int groups = pick(1, 3); groups > 0; --groups)
      rules_.push_back(makers_.emplace_back(pick_rule())(0.01));
    for (int left = pick(1, 12); left > 0; --left) invent_parameter();
    open();
    save();
  }

  void run() {
    for (int turn = 0; turn < 14; ++turn) {
      const auto group = pick<std::size_t>(0, rules_.size() - 1);
      if (one_in(2)) swapper_->rule_of(group) = rules_[group] = makers_[group](0.003 * pick(0, 20));
      step();
      if (one_in(4)) edit();
      if (one_in(checkpoint_rarity_)) save();
      if (one_in(7)) go_back();
      if (one_in(5)) compare(true);
    }
    compare(true);
  }

 private:
  struct Registration {
    enum Kind { named, unnamed, flat } kind;
    bool stored;
    Gpu* gpu;
    Memory weights;
    std::string id{};
  };

  Gpu* pick_place() const { return one_in(3) ? nullptr : gpu_; }
  Bytes values(std::size_t count, DType dtype) {
    return narrowed(random_floats(count, ++seed_), dtype);
  }

  void invent_parameter() {
    // Most are like the one before, so that they share tiles.
    RamParameter parameter =
        !ram_.empty() && !one_in(3)
            ? ram_.back()
            : RamParameter{pick({DType::bf16, DType::bf16, DType::f16, DType::f32, DType::f8_e4m3}),
                           pick({DType::bf16, DType::f16, DType::f32}),
                           0,
                           pick<std::size_t>(0, rules_.size() - 1),
                           {}};
    parameter.count = pick<std::size_t>(0, pick({3UL, 700UL, 700UL, 9000UL, 150'000UL}));
    parameter.weights = values(parameter.count, parameter.dtype);
    parameter.scale = parameter.dtype == DType::f8_e4m3 ? pick({1.0F, 0.003F}) : 1;
    const bool stored = one_in(3);
    Gpu* const gpu = stored ? nullptr : pick_place();
    const auto kind =
        pick({Registration::named, stored ? Registration::named : Registration::unnamed,
              Registration::flat});
    registrations_.push_back({kind, stored, gpu, Memory(gpu, parameter.weights)});
    ram_.push_back(std::move(parameter));
  }

  void open() {
    swapper_.reset();
    const auto targets = rules::supported_targets();
    rules::choose_target(targets[pick<std::size_t>(0, targets.size() - 1)]);
    io_.threads = pick(1U, 4U);
    swapper_.emplace(SwapperOptions{.paths = paths_,
                                    .memory = pick({4_MiB, 5_MiB, 24_MiB}),
                                    .durable = true,
                                    .io = io_,
                                    .tile_elements = tile_elements_,
                                    .log_length = pick(0U, 5U)},
                     rules_[0]);
    for (std::size_t group = 1; group < rules_.size(); ++group) swapper_->add_group(rules_[group]);
    for (std::size_t index = 0; index < ram_.size();) index += register_from(index);
    const bool resumed = swapper_->resume().has_value();
    if (one_in(2)) crowd_out_the_cache();
    if (resumed) return;
    for (std::size_t index = 0; index < ram_.size(); ++index) write_weights(index);
  }

  /// Even the least budget would cache most of these models. Swapping in a whole tensor takes room
  /// from the cache for good.
  void crowd_out_the_cache() {
    put(swapper_->tensors(), "ballast", Bytes(swapper_->stats().memory_budget / 4));
    std::vector<SwappedTensor> held;
    const auto hold_more = [&] { held.push_back(swapper_->tensors().swap_in("ballast")); };
    while (!fails_with(ErrorCode::budget_too_small, {}, hold_more)) {
    }
  }

  /// Returns how many parameters it registered.
  std::size_t register_from(std::size_t first) {
    const ParameterOptions options{ram_[first].group, ram_[first].gradient_dtype,
                                   ram_[first].scale};
    Registration& one = registrations_[first];
    const TensorView view = one.weights.view(ram_[first].dtype);
    const std::string name = "p" + std::to_string(first);
    if (one.kind == Registration::unnamed) one.id = swapper_->add(view, options).text();
    if (one.kind == Registration::named) {
      one.id = (one.stored ? swapper_->declare(name, view.dtype, view.shape, options)
                           : swapper_->add(name, view, options))
                   .text();
    }
    if (one.kind != Registration::flat) return 1;

    std::vector<FlatMember> members;
    for (std::size_t at = first;
         at < ram_.size() && registrations_[at].kind == Registration::flat &&
         ram_[at].group == options.group;
         ++at) {
      members.push_back({.weights = registrations_[at].weights.view(ram_[at].dtype),
                         .gradient_type = ram_[at].gradient_dtype,
                         .scale = ram_[at].scale});
      if (registrations_[at].stored) members.back().weights.data = nullptr;
    }
    const SwapInfo flat = swapper_->info(swapper_->add_flat_partition(options.group, members));
    for (const SwapInfo& member : flat.members) registrations_[first++].id = member.id;
    return members.size();
  }

  void write_weights(std::size_t index) {
    Registration& one = registrations_[index];
    one.weights.set(ram_[index].weights);
    if (one.stored)
      swapper_->write_weights(one.id,
                              Memory(pick_place(), ram_[index].weights).view(ram_[index].dtype));
  }

  void deliver(std::size_t index, bool overflow, std::deque<Memory>& lent) {
    RamParameter& parameter = ram_[index];
    const Registration& one = registrations_[index];
    const auto gradient = [&](std::size_t count, DType type) {
      std::vector<float> numbers = random_floats(count, ++seed_);
      if (overflow) numbers[pick<std::size_t>(0, count - 1)] = pick({INFINITY, NAN});
      return narrowed(numbers, type);
    };
    if (one_in(2)) {
      parameter.gradient = gradient(parameter.count, parameter.gradient_dtype);
      return swapper_->set_gradient(
          one.id, lent.emplace_back(one.gpu, *parameter.gradient).view(parameter.gradient_dtype));
    }
    for (int pieces = pick(1, 3); pieces > 0; --pieces) {
      const DType type = parameter.gradient_dtype == DType::f32 ? pick({DType::f32, DType::bf16})
                                                                : parameter.gradient_dtype;
      const auto first = one_in(2) ? 0 : pick<std::size_t>(0, parameter.count - 1);
      const Bytes piece = gradient(
          one_in(2) ? parameter.count - first : pick<std::size_t>(1, parameter.count - first),
          type);
      parameter.accumulate(piece, type, first);
      swapper_->accumulate_gradient(one.id, Memory(pick_place(), piece).view(type), first);
    }
  }

  void step() {
    std::deque<Memory> lent;
    const bool backwards = one_in(2);
    const bool early = one_in(4);
    for (std::size_t turn = 0; turn < ram_.size(); ++turn) {
      const std::size_t index = backwards ? ram_.size() - 1 - turn : turn;
      if (one_in(8)) swapper_->prefetch_state(registrations_[ram_.size() - 1 - index].id);
      if (ram_[index].count > 0 && !one_in(5)) deliver(index, !early && one_in(60), lent);
      if (early && !one_in(6)) swapper_->start_update(registrations_[index].id);
    }
    StepOptions options{.overlap = one_in(2)};
    if (!early) {
      options.max_grad_norm = pick<std::optional<double>>({std::nullopt, 1.0, 1e9});
      options.loss_scale = pick({1.0, 1.0, 8.0, 3.0});
    }
    const StepResult result = swapper_->step(options);
    const bool saves_at_once = options.overlap && one_in(4);
    if (saves_at_once) swapper_->checkpoint().detach();
    std::vector<Bytes> seen;
    for (std::size_t index = 0; index < ram_.size(); ++index) seen.push_back(weights_of(index));

    const StepResult expected = step_in_ram(ram_, rules_, options);
    if (saves_at_once) saved_ = ram_;
    RC_ASSERT(std::ranges::equal(seen, ram_, {}, {}, &RamParameter::weights));
    RC_ASSERT(result.applied == expected.applied);
    RC_ASSERT(result.non_finite_id.empty() == result.applied);
    if (result.applied && !(early && options.overlap))
      RC_ASSERT(result.grad_norm == expected.grad_norm);
    compare(false);
  }

  /// Waits for nothing else.
  Bytes weights_of(std::size_t index) {
    Registration& one = registrations_[index];
    if (!one.stored) {
      swapper_->wait_for(one.id);
      return one.weights.get();
    }
    Memory fetched(pick_place(), Bytes(ram_[index].weights.size()));
    swapper_->read_weights(one.id, fetched.view(ram_[index].dtype)).wait();
    return fetched.get();
  }

  void edit() {
    const auto index = pick<std::size_t>(0, ram_.size() - 1);
    RamParameter& parameter = ram_[index];
    const Bytes edited = values(pick<std::size_t>(0, parameter.count), parameter.dtype);
    std::ranges::copy(edited, parameter.weights.begin());
    write_weights(index);
  }

  void save() {
    swapper_->checkpoint().detach();
    saved_ = ram_;
  }

  void go_back() {
    for (Registration& one : registrations_)
      one.weights.set(random_bytes(one.weights.get().size(), ++seed_));
    one_in(3) ? void(swapper_->roll_back(swapper_->checkpoints().back().number)) : open();
    ram_ = saved_;
    compare(false);
  }

  void compare(bool with_state) {
    for (std::size_t index = 0; index < ram_.size(); ++index) {
      const RamParameter& expected = ram_[index];
      Registration& one = registrations_[index];
      require(same(weights_of(index), expected.weights) << " in the weights of " << one.id);

      const SwapInfo info = swapper_->info(one.id);
      RC_ASSERT(info.steps == expected.steps && info.scale == expected.scale);
      if (!with_state || expected.steps == 0) continue;
      auto field = expected.fields.begin();
      for (const std::string& name : info.fields) {
        require(
            same(state_of(*swapper_, one.id, name), name == "master" ? expected.master : *field++)
            << " in " << name << " of " << one.id);
      }
    }
  }

  Gpu* gpu_;
  IoOptions io_;
  TempDir dir_;
  std::vector<fs::path> paths_ =
      one_in(4) ? std::vector{dir_ / "a", dir_ / "b"} : std::vector{dir_.path()};

  std::uint64_t tile_elements_ = pick({1024, 1024, 3072, 16384, 49152});
  int checkpoint_rarity_ = pick({1, 2, 5});
  std::uint64_t seed_ = pick(0, 1 << 30);
  std::vector<RuleMaker> makers_;
  std::vector<Rule> rules_;
  std::vector<RamParameter> ram_;
  std::vector<RamParameter> saved_;
  std::deque<Registration> registrations_;
  std::optional<OptimizerSwapper> swapper_;
};

class Exactness : public EachGpu {
 protected:
  void TearDown() override { rules::choose_target(rules::supported_targets().back()); }
};
INSTANTIATE_TEST_SUITE_P(Gpus, Exactness, all_gpus(), name_of_param);

TEST(ExactnessOnTheHost, AnyScheduleGivesTheBitsOfARunInRam) {
  EXPECT_TRUE(rc::check([] { Schedule(nullptr, {}).run(); }));
  rules::choose_target(rules::supported_targets().back());
}

TEST_P(Exactness, AnyScheduleGivesTheBitsOfARunInRam) {
  EXPECT_TRUE(rc::check([this] { Schedule(gpu.get(), io()).run(); }));
}

}  // namespace
}  // namespace swapline::testing
