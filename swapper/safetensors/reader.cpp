#include <algorithm>

#include "aio/fail.hpp"
#include "swapline/safetensors.hpp"
#include "swapper/safetensors/gather.hpp"
#include "swapper/safetensors/host_memory.hpp"
#include "swapper/safetensors/to_store.hpp"

namespace swapline {
namespace {

using safetensors::Located;
using safetensors::Source;
using safetensors::Target;
using store::concerning;

/// Pinning the pool takes time, so it is no larger than the checkpoint, or any drive, can use.
std::uint64_t pool_size(std::uint64_t budget, std::uint64_t data_bytes) {
  return std::min(budget, std::clamp(data_bytes, 8_MiB, 256_MiB));
}

}  // namespace

class SafetensorsReader::Impl {
 public:
  Impl(const std::filesystem::path& path, const SafetensorsOptions& options)
      : shards(path),
        memory(pool_size(options.memory, shards.data_bytes())),
        engine(memory, memory / 2, options.io),
        gatherer(engine) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { engine.operations.drain(); }

  void check() {
    engine.home.require();
    engine.operations.report_failure();
  }

  std::shared_ptr<const Source> source_of(const LoadItem& item) const {
    const Located tensor = shards.find(item.name);
    return concerning(item.name, [&] {
      return std::make_shared<const Source>(
          tensor, safetensors::select_share(tensor.entry->shape, item.share),
          item.dtype.value_or(tensor.entry->dtype));
    });
  }

  Target target_of(const std::shared_ptr<const Source>& source, const TensorView& out) {
    engine.admit(out.place, out.data, source->bytes);
    return {source, 0, static_cast<std::byte*>(out.data), source->bytes, out.place};
  }

  const safetensors::Shards shards;
  const std::uint64_t memory;
  aio::Engine engine;
  safetensors::Gatherer gatherer;
};

SafetensorsReader::SafetensorsReader(const std::filesystem::path& file_or_folder,
                                     const SafetensorsOptions& options)
    : impl_(aio::make_process_bound<Impl>(file_or_folder, options)) {}

bool SafetensorsReader::contains(const std::string& name) const {
  return impl_->shards.contains(name);
}

TensorInfo SafetensorsReader::info(const std::string& name, const Share& share) const {
  const safetensors::Entry& entry = *impl_->shards.find(name).entry;
  return {entry.dtype,
          concerning(name, [&] { return safetensors::select_share(entry.shape, share).shape; })};
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names;
  for (const safetensors::Shard& shard : impl_->shards.all()) {
    for (const safetensors::Entry& entry : shard.header.entries) names.push_back(entry.name);
  }
  std::ranges::sort(names);
  return names;
}

std::map<std::string, std::string> SafetensorsReader::aliases() const {
  return impl_->shards.aliases();
}

std::map<std::string, std::string> SafetensorsReader::metadata() const {
  return impl_->shards.metadata();
}

Transfer SafetensorsReader::read(const std::string& name, const TensorView& out,
                                 const Share& share) {
  const ReadItem item{name, out, share};
  return read({&item, 1});
}

Transfer SafetensorsReader::read(std::span<const ReadItem> batch) {
  impl_->check();
  std::vector<Target> targets;
  for (const ReadItem& item : batch) {
    const TensorView& out = item.out;
    const auto source = impl_->source_of({item.name, item.share, out.dtype});
    const Shape& shape = source->selection.shape;
    if (out.shape != shape && out.shape != Shape{count_of(shape)}) {
      fail_id(ErrorCode::invalid_argument, item.name, "{} is {}, but the destination is {}",
              item.share.split.kind == Split::Kind::whole ? "it" : "this rank's share",
              describe(info(item.name).dtype, shape), describe(out.dtype, out.shape));
    }
    targets.push_back(concerning(item.name, [&] { return impl_->target_of(source, out); }));
  }
  return impl_->gatherer.start(std::move(targets));
}

Transfer SafetensorsReader::read_range(const std::string& name, std::uint64_t first,
                                       const TensorView& out) {
  impl_->check();
  const Located tensor = impl_->shards.find(name);
  return impl_->gatherer.start({concerning(name, [&] {
    const auto source = std::make_shared<const Source>(
        tensor, safetensors::select_range(tensor.entry->shape, {first, out.count()}), out.dtype);
    return impl_->target_of(source, out);
  })});
}

std::vector<HostTensor> SafetensorsReader::load(std::span<const LoadItem> batch, const Poll& poll) {
  impl_->check();
  std::vector<std::shared_ptr<const Source>> sources;
  std::vector<TensorInfo> infos;
  for (const LoadItem& item : batch) {
    const Source& source = *sources.emplace_back(impl_->source_of(item));
    infos.push_back({source.dtype, source.selection.shape});
  }
  std::vector<HostTensor> tensors = safetensors::allocate_on_host(infos);
  std::vector<Target> targets;
  for (std::size_t index = 0; index < tensors.size(); ++index)
    targets.push_back(impl_->target_of(sources[index], tensors[index].view));

  const auto cancelled = std::make_shared<std::atomic<bool>>();
  const Transfer reading = impl_->gatherer.start(std::move(targets), cancelled);
  try {
    while (poll && !reading.done(std::chrono::milliseconds(50))) poll();
  } catch (...) {
    *cancelled = true;
    throw;
  }
  reading.wait();
  return tensors;
}

void SafetensorsReader::load(std::span<const LoadItem> batch, Tensors& store, const Poll& poll) {
  impl_->check();
  std::vector<safetensors::StoreItem> items;
  for (const LoadItem& item : batch) items.push_back({item.name, impl_->source_of(item)});
  safetensors::stream_to_store(impl_->engine, impl_->gatherer, items, store.checked(), poll);
}

std::uint64_t SafetensorsReader::bytes_read() const { return impl_->gatherer.bytes_read(); }

IoReport SafetensorsReader::report() const { return impl_->engine.report(); }

}  // namespace swapline
