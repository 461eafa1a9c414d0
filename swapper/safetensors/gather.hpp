#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "aio/engine.hpp"
#include "swapper/safetensors/converter.hpp"
#include "swapper/safetensors/selection.hpp"
#include "swapper/safetensors/shards.hpp"

namespace swapline::safetensors {

/// Part of a tensor in a shard, as the bytes that it becomes in the type `to`.
struct Source {
  /// Throws if it cannot be converted, or is not whole bytes.
  Source(Located tensor, Selection part, DType to);

  const Shard* shard;
  std::uint64_t offset;  // Of the tensor, in the file.
  Converter converter;
  Selection selection;  // Its ranges and its stride count the converter's units.
  DType dtype;
  std::uint64_t bytes;
};

/// Memory that wants the bytes of a source from `first`.
struct Target {
  std::shared_ptr<const Source> source;
  std::uint64_t first;
  std::byte* memory;
  std::uint64_t size;
  Place place{};
};

/// Fills memory from shards. It reads only blocks that hold something wanted, and neighbouring ones
/// in one request, so that small tensors cost no more than large. Thread-safe.
class Gatherer {
 public:
  using Cancelled = std::shared_ptr<std::atomic<bool>>;

  explicit Gatherer(aio::Engine& engine) : engine_(engine) {}

  /// The memory has been admitted. Setting `cancelled` ends the transfer early, and without error.
  Transfer start(std::vector<Target> targets,
                 Cancelled cancelled = std::make_shared<std::atomic<bool>>());

  std::uint64_t bytes_read() const {
    return engine_.disk.bytes_moved(Direction::read) + bytes_from_cache_;
  }

 private:
  struct Batch;
  struct Run;
  class Planner;

  aio::Task fill(std::shared_ptr<const Batch> batch, std::vector<aio::Slice> slices);
  aio::Task serve(Planner& planner);
  aio::Task read(const Run& run);

  aio::Engine& engine_;
  std::atomic<std::uint64_t> bytes_from_cache_ = 0;
};

}  // namespace swapline::safetensors
