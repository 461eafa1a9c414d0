#include <algorithm>
#include <numeric>

#include "swapline/zero3.hpp"
#include "zero3/courier.hpp"
#include "zero3/messages.hpp"
#include "zero3/reducer.hpp"
#include "zero3/weight_files.hpp"

namespace swapline::zero3 {

class Driver::Impl {
 public:
  Impl(const DriverOptions& options, const std::vector<Rule>& rules, std::vector<Layer> model)
      : layers(std::move(model)),
        rank(options, rules, layers),
        gatherer(rank),
        resumed(rank.swapper.resume()),
        reducer_(rank),
        ran_here_(layers.size(), true),
        tape_(layers.size()) {
    std::iota(tape_.begin(), tape_.end(), 0);
    // First, so that stored weights do not take the room that is meant for the state.
    if (options.state == Placement::host) prefetch_state();
    if (resumed) return;
    if (!options.initial_weights.empty()) {
      load_weights(rank, options.initial_weights);
    } else {
      for (Shard& shard : rank.shards) shard.initialize();
    }
  }

  void forward() {
    const std::vector<std::size_t> expected = std::exchange(tape_, {});
    run_pass([&] {
      for (std::size_t layer = 0; layer < layers.size(); ++layer) {
        if (!runs_anywhere(layer)) continue;
        tape_.push_back(layer);
        const auto next = std::ranges::upper_bound(expected, layer);
        const auto weights = fetch(layer, next != expected.end() ? *next : none);
        if (!ran_here_[layer]) continue;
        layers[layer].forward(weights);
        rank.memory.finish_compute();
      }
    });
  }

  void backward(bool update) {
    const std::vector<std::size_t> order(tape_.rbegin(), tape_.rend());
    reducer_.begin(order, update);
    run_pass([&] {
      std::array<Transfer, 2> reduced;
      for (std::size_t turn = 0; turn < order.size(); ++turn) {
        const std::size_t layer = order[turn];
        const auto weights = fetch(layer, turn + 1 < order.size() ? order[turn + 1] : none);
        if (turn == 0) courier_.send([this] { prefetch_state(); }).detach();
        reduced.at(turn % 2).wait();
        reduced.at(turn % 2) =
            courier_.send([=, this, present = differentiate(layer, weights, turn % 2)] {
              reducer_.reduce(layer, turn % 2, present);
            });
      }
    });
  }

  const std::vector<Layer> layers;
  Rank rank;
  Gatherer gatherer;
  const std::optional<Resumed> resumed;
  std::optional<ActivationOffload> activations;

 private:
  static constexpr std::size_t none = SIZE_MAX;

  struct Fetch {
    std::size_t layer = none;
    Transfer arrived;
  };

  void run_pass(const std::function<void()>& pass) {
    fetches_ = {};
    rank.memory.finish_compute();  // A pass that threw may have left kernels on the buffers.
    courier_.during(pass);
  }

  void prefetch_state() {
    for (std::size_t index = 0; index < rank.shards.size(); ++index) {
      if (rank.plan.partitions[index].trainable)
        rank.swapper.prefetch_state(rank.shards[index].id());
    }
  }

  /// A layer that any rank runs is gathered and reduced by all of them.
  bool runs_anywhere(std::size_t layer) {
    if (!layers[layer].runs) return true;
    ran_here_[layer] = layers[layer].runs();
    char runs = ran_here_[layer] ? 1 : 0;
    if (!rank.is_alone())
      courier_.send([&] { combine(rank.peers, std::span(&runs, 1), std::bit_or()); }).wait();
    return runs != 0;
  }

  /// Returns the weights of `layer`, and has those of `next` on their way.
  std::span<const ConstTensorView> fetch(std::size_t layer, std::size_t next) {
    const std::size_t slot = fetches_[1].layer == layer || fetches_[0].layer == next ? 1 : 0;
    for (const auto& [wanted, into] : {std::pair(layer, slot), std::pair(next, 1 - slot)}) {
      if (wanted == none || fetches_.at(into).layer == wanted) continue;
      fetches_.at(into) = {wanted,
                           courier_.send([this, wanted, into] { gatherer.gather(wanted, into); })};
    }
    fetches_.at(slot).arrived.wait();
    if (layers[layer].take_scales && ran_here_[layer])
      layers[layer].take_scales(gatherer.in(slot).scales);
    return gatherer.in(slot).weights;
  }

  /// Says which parameters got a gradient.
  std::vector<char> differentiate(std::size_t index, std::span<const ConstTensorView> weights,
                                  std::size_t slot) {
    const Layer& layer = layers[index];
    std::vector<char> present(layer.parameters.size(), 0);
    if (!ran_here_[index]) return present;
    layer.backward(weights, reducer_.views(index, slot));
    rank.memory.finish_compute();
    for (std::size_t at = 0; at < present.size(); ++at)
      present[at] = !layer.has_gradient || layer.has_gradient(at) ? 1 : 0;
    return present;
  }

  Reducer reducer_;
  std::vector<bool> ran_here_;
  std::vector<std::size_t> tape_;  // The layers that any rank ran in the last forward pass.
  Courier courier_;
  std::array<Fetch, 2> fetches_;
};

Driver::Driver(const DriverOptions& options, const std::vector<Rule>& rules,
               std::vector<Layer> layers)
    : impl_(std::make_unique<Impl>(options, rules, std::move(layers))) {}

Driver::Driver(Driver&&) noexcept = default;
Driver& Driver::operator=(Driver&&) noexcept = default;
Driver::~Driver() = default;

const std::optional<Resumed>& Driver::resumed() const { return impl_->resumed; }

void Driver::forward() { impl_->forward(); }

void Driver::backward(const BackwardOptions& options) { impl_->backward(options.update); }

StepResult Driver::step(const StepOptions& options) {
  Rank& rank = impl_->rank;
  StepOptions joint = options;
  joint.overlap |= rank.options.overlap;
  if (!rank.is_alone()) {
    joint.sum_over_ranks = [&](double own) { return rank.peers.sum(own); };
    const auto is_rescaled = [](const Partition& one) {
      return one.trainable && one.dtype == DType::f8_e4m3;
    };
    if (std::ranges::any_of(rank.plan.partitions, is_rescaled)) {
      joint.greatest_over_ranks = [&](std::span<float> values) {
        combine(rank.peers, values, std::ranges::max);
      };
    }
  }
  return rank.swapper.step(joint);
}

Transfer Driver::checkpoint(const CheckpointOptions& options) {
  return impl_->rank.swapper.checkpoint(options);
}

void Driver::export_weights(const std::filesystem::path& out, std::uint64_t shard_size) {
  zero3::export_weights(impl_->rank, impl_->gatherer, out, shard_size);
}

OptimizerSwapper& Driver::swapper() { return impl_->rank.swapper; }

ActivationOffload& Driver::activations() {
  const DriverOptions& options = impl_->rank.options;
  if (!impl_->activations)
    impl_->activations.emplace(
        ActivationOptions{options.swapper.paths, options.activation_memory, options.swapper.io});
  return *impl_->activations;
}

}  // namespace swapline::zero3
