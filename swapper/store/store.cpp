#include "swapline/store.hpp"

#include <algorithm>
#include <exception>

#include "aio/fail.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline {
namespace {

/// It must cover the drive's latency. And reads into buffers that are still in the CPU's cache can
/// be a third slower, so more than that cache is worth having.
std::uint64_t staging_per_drive(const StoreOptions& options) {
  const std::uint64_t share = options.memory / 4 / std::max<std::size_t>(options.paths.size(), 1);
  return std::clamp<std::uint64_t>(share, 16_MiB, 64_MiB);
}

store::TensorStore& opened(const std::shared_ptr<store::TensorStore>& tensors) {
  if (!tensors) fail(ErrorCode::invalid_state, "the store is closed");
  tensors->volume.engine.home.require();
  return *tensors;
}

/// With `despite_failures`, what was written well is committed even if a `put` has failed unseen.
void commit_tensors(store::TensorStore& tensors, const CheckpointOptions& options,
                    bool despite_failures) {
  const std::lock_guard lock(tensors.history_mutex);
  tensors.volume.history.validate(options);
  const std::uint64_t revision = tensors.catalog.revision();
  store::Manifest manifest = tensors.settled_manifest();
  if (!despite_failures) tensors.check();
  // An optimizer's state, if the store has one, passes through unchanged.
  manifest.info.step = tensors.base.info.step;
  manifest.sections = tensors.base.sections;
  if (!manifest.sections.empty()) manifest.version = tensors.base.version;
  tensors.volume.history.checkpoint(std::move(manifest), options).wait();
  tensors.base.extra = options.extra;
  tensors.base_revision = revision;
}

}  // namespace

store::TensorStore& Tensors::checked() const {
  opened(tensors_).check();
  return *tensors_;
}

Transfer Tensors::put(const SwapId& id, const ConstTensorView& tensor) {
  const PutItem item{id, tensor};
  return put({&item, 1});
}

Transfer Tensors::put(std::span<const PutItem> batch) { return checked().put(batch); }

Transfer Tensors::get(const SwapId& id, const TensorView& out) {
  const GetItem item{id, out};
  return get({&item, 1});
}

Transfer Tensors::get(std::span<const GetItem> batch) { return checked().get(batch); }

Transfer Tensors::put_range(const SwapId& id, std::uint64_t first, const ConstTensorView& values) {
  return checked().put_range(id, first, values);
}

Transfer Tensors::get_range(const SwapId& id, std::uint64_t first, const TensorView& out) {
  const GetItem item{id, out};
  return checked().get({&item, 1}, first);
}

void Tensors::prefetch(const SwapId& id) {
  store::TensorStore& tensors = checked();
  tensors.prefetcher.request(tensors.catalog.find(id.text()));
}

void Tensors::drop_prefetches() { checked().prefetcher.clear(); }

SwappedTensor Tensors::swap_in(const SwapId& id) {
  const std::shared_ptr<store::Fetched> fetched = checked().swap_in(id);
  const store::TensorRecord& record = *fetched->version.record;
  struct Loan {
    std::shared_ptr<store::TensorStore> lender;
    aio::Lease memory;
  };
  const auto loan = aio::make_process_bound<Loan>(Loan{tensors_, std::move(fetched->memory)});
  return {id, {loan->memory.data(), record.dtype, record.shape}, {loan, &loan->memory}};
}

void Tensors::swap_out(SwappedTensor tensor) {
  store::TensorStore& tensors = checked();
  if (!tensor.memory || !tensors.volume.engine.pool.contains(aio::as_source(tensor.view.data))) {
    fail_id(ErrorCode::invalid_argument, tensor.id.text(), "it was not swapped in from this store");
  }
  // The write takes the memory alone: a worker must never hold the last reference to the store.
  auto memory =
      std::make_shared<aio::Lease>(std::move(*static_cast<aio::Lease*>(tensor.memory.get())));
  if (!*memory) fail_id(ErrorCode::invalid_state, tensor.id.text(), "it was swapped out already");
  const PutItem item{std::move(tensor.id), tensor.view};
  tensors.put({&item, 1}, std::move(memory)).detach();
}

void Tensors::erase(const SwapId& id) { checked().erase(id); }

bool Tensors::contains(const SwapId& id) const { return checked().catalog.contains(id.text()); }

TensorInfo Tensors::info(const SwapId& id) const {
  const auto record = checked().catalog.find(id.text()).record;
  return {record->dtype, record->shape};
}

std::vector<SwapId> Tensors::ids() const {
  std::vector<std::string> texts = checked().catalog.ids();
  std::ranges::sort(texts);
  return {std::make_move_iterator(texts.begin()), std::make_move_iterator(texts.end())};
}

void Tensors::wait_all() {
  opened(tensors_).volume.engine.operations.drain();
  checked();
}

Store::Store(const StoreOptions& options)
    : Tensors(aio::make_process_bound<store::TensorStore>(options, staging_per_drive(options))),
      exceptions_at_start_(std::uncaught_exceptions()) {}

Store::~Store() {
  if (std::uncaught_exceptions() > exceptions_at_start_) return;
  try {
    close();
  } catch (const std::exception&) {
    return;  // The last checkpoint stands. Callers who need to know call `close`.
  }
}

void Store::commit(const CheckpointOptions& options) { commit_tensors(checked(), options, false); }

std::string Store::extra() const {
  store::TensorStore& tensors = checked();
  const std::lock_guard lock(tensors.history_mutex);
  return tensors.base.extra;
}

std::vector<CheckpointInfo> Store::checkpoints() const {
  store::TensorStore& tensors = checked();
  const std::lock_guard lock(tensors.history_mutex);
  return tensors.volume.history.checkpoints();
}

void Store::roll_back(const CheckpointId& checkpoint) {
  store::TensorStore& tensors = checked();
  const std::lock_guard lock(tensors.history_mutex);
  store::Manifest manifest = tensors.volume.history.load_whole(checkpoint);
  tensors.volume.history.remove_after(manifest.info.number);
  tensors.reset(std::move(manifest));
}

void Store::delete_checkpoint(const CheckpointId& checkpoint) {
  store::TensorStore& tensors = checked();
  const std::lock_guard lock(tensors.history_mutex);
  tensors.volume.history.require_whole_fallback(checkpoint);
  tensors.volume.history.remove(checkpoint);
  tensors.base_revision.reset();  // It may have been the newest.
}

void Store::close() {
  const std::shared_ptr<store::TensorStore> tensors = std::move(tensors_);
  if (!tensors || !tensors->volume.engine.home.is_current()) return;
  tensors->volume.engine.operations.drain();
  if (tensors->volume.history.is_durable() &&
      tensors->base_revision != tensors->catalog.revision()) {
    commit_tensors(*tensors, {}, true);
  }
  tensors->check();
}

Stats Store::stats() const { return opened(tensors_).stats(); }

IoReport Store::report() const { return opened(tensors_).volume.report(); }

void roll_back(const std::vector<std::filesystem::path>& paths, const CheckpointId& checkpoint) {
  store::Volume volume({.paths = paths, .memory = 32_MiB}, 16_MiB, false);
  volume.history.remove_after(volume.history.load_whole(checkpoint).info.number);
}

}  // namespace swapline
