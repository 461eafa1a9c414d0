#include <array>

#include "swapline/zero3.hpp"
#include "zero3/partition.hpp"

namespace swapline::zero3 {
namespace {

const Rule& checked_first_rule(const DriverOptions& options, const std::vector<Rule>& rules,
                               const std::vector<Layer>& layers) {
  if (rules.empty()) throw Error(ErrorCode::invalid_argument, "the driver needs a rule");
  if (options.dtype != DType::bf16 && options.dtype != DType::f16 && options.dtype != DType::f32) {
    throw Error(ErrorCode::invalid_argument, "the driver trains bf16, f16 or f32 weights, not " +
                                                 std::string(name_of(options.dtype)));
  }
  for (std::size_t index = 0; index < layers.size(); ++index) {
    if (layers[index].forward && layers[index].backward) continue;
    throw Error(ErrorCode::invalid_argument,
                "layer " + std::to_string(index) + " lacks its forward or backward");
  }
  return rules.front();
}

}  // namespace

class Driver::Impl {
 public:
  Impl(const DriverOptions& options, const std::vector<Rule>& rules, std::vector<Layer> model)
      : swapper(options.swapper, checked_first_rule(options, rules, model)),
        layers(std::move(model)) {
    for (std::size_t group = 1; group < rules.size(); ++group) swapper.add_group(rules[group]);
    partitions.reserve(layers.size());
    for (const Layer& layer : layers)
      partitions.emplace_back(swapper, layer, options.dtype, options.weights);
    resumed = swapper.resume();
    for (std::size_t index = 0; !resumed && index < layers.size(); ++index)
      partitions[index].initialize(layers[index]);
  }

  /// Calls `use` with each layer's index and weights, while the next layer's are on their way.
  template <class Use>
  void sweep(bool reversed, Use use) {
    const auto layer_at = [&](std::size_t turn) {
      return reversed ? layers.size() - 1 - turn : turn;
    };
    std::array<Transfer, 2> arrived;
    std::array<std::byte*, 2> flat{};
    for (std::size_t turn = 0; turn <= layers.size(); ++turn) {
      if (turn < layers.size()) {
        flat[turn % 2] = partitions[layer_at(turn)].gather(gathered_[turn % 2], arrived[turn % 2]);
      }
      if (turn == 0) continue;
      const std::size_t index = layer_at(turn - 1);
      arrived[(turn - 1) % 2].wait();
      const std::vector<TensorView> views = partitions[index].views_into(flat[(turn - 1) % 2]);
      use(index, std::vector<ConstTensorView>(views.begin(), views.end()));
    }
  }

  OptimizerSwapper swapper;
  std::vector<Layer> layers;
  std::vector<Partition> partitions;
  std::optional<Resumed> resumed;
  std::vector<std::byte> gradient;

 private:
  std::array<std::vector<std::byte>, 2> gathered_;
};

Driver::Driver(const DriverOptions& options, const std::vector<Rule>& rules,
               std::vector<Layer> layers)
    : impl_(std::make_unique<Impl>(options, rules, std::move(layers))) {}

Driver::Driver(Driver&&) noexcept = default;
Driver& Driver::operator=(Driver&&) noexcept = default;
Driver::~Driver() = default;

const std::optional<Resumed>& Driver::resumed() const { return impl_->resumed; }

void Driver::forward() {
  impl_->sweep(false, [this](std::size_t index, const std::vector<ConstTensorView>& weights) {
    impl_->layers[index].forward(weights);
  });
}

void Driver::backward() {
  impl_->sweep(true, [this](std::size_t index, const std::vector<ConstTensorView>& weights) {
    Partition& partition = impl_->partitions[index];
    std::vector<std::byte>& gradient = impl_->gradient;
    gradient.resize(std::max(gradient.size(), partition.bytes()));
    impl_->layers[index].backward(weights, partition.views_into(gradient.data()));
    partition.add_gradient(gradient.data());
  });
}

StepResult Driver::step(const StepOptions& options) { return impl_->swapper.step(options); }

Transfer Driver::checkpoint(const CheckpointOptions& options) {
  return impl_->swapper.checkpoint(options);
}

OptimizerSwapper& Driver::swapper() { return impl_->swapper; }

}  // namespace swapline::zero3
