#include "swapline/optimizer.hpp"

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/optimizer/state_access.hpp"
#include "swapper/optimizer/trainer.hpp"
#include "swapper/optimizer/weights.hpp"
#include "swapper/rules/vector_target.hpp"

namespace swapline {

using optimizer::Parameter;
using optimizer::ParameterRange;
using store::concerning;

class OptimizerSwapper::Impl : public optimizer::Trainer {
 public:
  Impl(const SwapperOptions& options, Rule rule)
      : Trainer(options, std::move(rule)), tensors(context.tensors) {}

  // From the least that a call may ask for to the most.
  Impl& running() {
    require_ready();
    return *this;
  }

  Impl& settled() {
    settle();
    return *this;
  }

  Impl& sound() {
    settled().end_prefetches();
    require_sound();
    require_no_open_step();
    return *this;
  }

  Impl& ready() { return sound().running(); }

  ParameterRange find(const SwapId& id) const { return context.layout.find(id.text()); }

  Tensors tensors;
};

OptimizerSwapper::OptimizerSwapper(const SwapperOptions& options, Rule rule)
    : impl_(aio::make_process_bound<Impl>(options, std::move(rule))) {}

OptimizerSwapper::Impl& OptimizerSwapper::opened() const {
  if (!impl_) fail(ErrorCode::invalid_state, "the optimizer is closed");
  impl_->context.engine.home.require();
  return *impl_;
}

std::size_t OptimizerSwapper::add_group(Rule rule) {
  return opened().sound().registry.add_group(std::move(rule));
}

Rule& OptimizerSwapper::rule_of(std::size_t group) { return opened().registry.rule_of(group); }

SwapId OptimizerSwapper::add(const SwapId& id, const TensorView& weights,
                             const ParameterOptions& options) {
  return opened().sound().registry.add(id, weights, options, false);
}

SwapId OptimizerSwapper::add(const TensorView& weights, const ParameterOptions& options) {
  return opened().sound().registry.add(std::nullopt, weights, options, false);
}

SwapId OptimizerSwapper::declare(const SwapId& id, DType dtype, const Shape& shape,
                                 const ParameterOptions& options) {
  return opened().sound().registry.add(id, {nullptr, dtype, shape}, options, true);
}

SwapId OptimizerSwapper::add_flat_partition(std::size_t group, std::span<const FlatMember> members,
                                            unsigned rank) {
  return opened().sound().registry.add_flat_partition(group, members, rank);
}

void OptimizerSwapper::move_weights(const SwapId& id, const TensorView& weights) {
  Impl& impl = opened().settled();
  impl.require_sound();
  concerning(id.text(), [&] { impl.registry.move_weights(impl.find(id), weights); });
}

std::optional<Resumed> OptimizerSwapper::resume() { return opened().sound().resume(); }

bool OptimizerSwapper::awaits_resume() const { return opened().awaits_resume(); }

void OptimizerSwapper::set_gradient(const SwapId& id, const ConstTensorView& gradient) {
  Impl& impl = opened().settled().running();
  concerning(id.text(), [&] { impl.gradients.lend(impl.find(id), gradient); });
}

void OptimizerSwapper::accumulate_gradient(const SwapId& id, const ConstTensorView& gradient,
                                           std::uint64_t first) {
  Impl& impl = opened().settled().running();
  concerning(id.text(), [&] { impl.gradients.accumulate(impl.find(id), gradient, first); });
}

void OptimizerSwapper::clear_gradients() { opened().sound().gradients.clear(); }

StepResult OptimizerSwapper::step(const StepOptions& options) {
  return opened().settled().running().step(options);
}

void OptimizerSwapper::wait_for(const SwapId& id) {
  Impl& impl = opened();
  impl.wait_for(impl.find(id));
  impl.require_sound();
}

void OptimizerSwapper::wait() {
  Impl& impl = opened().settled();
  impl.context.schedule.wait_for_all_tiles();
  impl.require_sound();
}

void OptimizerSwapper::start_update(const SwapId& id) {
  Impl& impl = opened().settled().running();
  concerning(id.text(), [&] { impl.start_update(impl.find(id)); });
}

void OptimizerSwapper::prefetch_state(const SwapId& id) {
  Impl& impl = opened().settled().running();
  impl.prefetch_state(impl.find(id));
}

std::uint64_t OptimizerSwapper::steps_done() const { return opened().steps_done; }

double OptimizerSwapper::loss_scale() const { return opened().loss_scale(); }

Transfer OptimizerSwapper::checkpoint(const CheckpointOptions& options) {
  return opened().checkpoint(options);
}

std::vector<CheckpointInfo> OptimizerSwapper::checkpoints() const {
  return opened().settled().context.volume.history.checkpoints();
}

Resumed OptimizerSwapper::roll_back(const CheckpointId& checkpoint) {
  return opened().sound().roll_back(checkpoint);
}

void OptimizerSwapper::delete_checkpoint(const CheckpointId& checkpoint) {
  opened().ready().delete_checkpoint(checkpoint);
}

void OptimizerSwapper::initialize(
    const SwapId& id, const std::function<void(std::uint64_t, const TensorView&)>& fill) {
  constexpr std::uint64_t piece_bytes = 8_MiB;
  Impl& impl = opened().ready();
  const ParameterRange range = impl.find(id);
  std::vector<std::byte> buffer;
  for (std::size_t index = range.first; index < range.first + range.count; ++index) {
    const Parameter& member = impl.context.layout.parameters[index];
    const std::uint64_t base = member.offset - impl.context.layout.parameters[range.first].offset;
    const std::uint64_t stride = std::bit_floor(piece_bytes / bytes_of(member.dtype, 1));
    for (std::uint64_t at = 0; at < member.count; at += stride) {
      TensorView piece{nullptr, member.dtype, {std::min(stride, member.count - at)}};
      buffer.assign(piece.bytes(), std::byte{0});
      piece.data = buffer.data();
      fill(base + at, piece);
      write_weights(member.id, piece, at);
    }
  }
}

void OptimizerSwapper::write_weights(const SwapId& id, const ConstTensorView& values,
                                     std::uint64_t first) {
  Impl& impl = opened().ready();
  const auto touches = concerning(
      id.text(), [&] { return locate_stored(impl.context, impl.find(id), values, first); });
  impl.context.engine.operations.drain();
  impl.irreversibly([&] { write_stored(impl.cache, touches, values); });
}

Transfer OptimizerSwapper::read_weights(const SwapId& id, const TensorView& out,
                                        std::uint64_t first) {
  Impl& impl = opened().running();
  // The update's own copies must not queue behind a transfer that waits for a worker.
  if (!out.place.on_host() && !impl.context.gpus.empty()) wait();
  impl.wait_for(impl.find(id));
  return concerning(id.text(), [&] {
    return read_stored(impl.context, id.text(),
                       locate_stored(impl.context, impl.find(id), out, first), out);
  });
}

void OptimizerSwapper::read_state(std::span<const StateItem> items) {
  Impl& impl = opened().ready();
  impl.context.quiesce();
  optimizer::StateAccess(impl.context, impl.cache, items).read();
}

void OptimizerSwapper::write_state(std::span<const StateItem> items) {
  Impl& impl = opened().ready();
  impl.context.quiesce();
  optimizer::StateAccess access(impl.context, impl.cache, items);
  impl.irreversibly([&] { access.write(); });
}

void OptimizerSwapper::set_steps(const SwapId& id, std::uint64_t steps) {
  Impl& impl = opened().ready();
  for (Parameter& parameter : impl.context.layout[impl.find(id)]) parameter.steps = steps;
}

void OptimizerSwapper::set_steps_done(std::uint64_t steps) { opened().ready().steps_done = steps; }

void OptimizerSwapper::set_scale(const SwapId& id, float scale) {
  Impl& impl = opened().ready();
  const std::span<Parameter> members = impl.context.layout[impl.find(id)];
  for (const Parameter& member : members)
    concerning(member.id, [&] { optimizer::check_scale(member.dtype, scale); });
  for (Parameter& member : members) {
    member.scale = scale;
    for (const optimizer::SegmentRef& segment : member.segments)
      segment.tile->weights_edited = true;
  }
}

float OptimizerSwapper::scale(const SwapId& id) const {
  Impl& impl = opened();
  return impl.context.layout[impl.find(id)].front().scale;
}

Tensors& OptimizerSwapper::tensors() { return opened().ready().tensors; }

SwapInfo OptimizerSwapper::info(const SwapId& id) const {
  return opened().settled().context.layout.info(id.text());
}

Stats OptimizerSwapper::stats() const { return opened().stats(); }

IoReport OptimizerSwapper::report() const {
  IoReport report = opened().context.volume.report();
  report.capabilities.push_back(
      {"vector unit", true, std::string(rules::name_of(rules::current_target()))});
  return report;
}

std::vector<std::filesystem::path> OptimizerSwapper::directories() const {
  const std::vector<std::string> paths = opened().context.volume.drives.paths();
  return {paths.begin(), paths.end()};
}

void OptimizerSwapper::close() {
  const std::shared_ptr<Impl> impl = std::move(impl_);
  if (!impl || !impl->context.engine.home.is_current()) return;
  impl->context.schedule.drain();
  impl->context.engine.operations.drain();
  impl->context.schedule.rethrow_unseen_failure();
  impl->context.volume.history.settle();
  impl->context.tensors->check();
}

}  // namespace swapline
