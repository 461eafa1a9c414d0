#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "swapline/store.hpp"
#include "swapper/store/catalog.hpp"
#include "swapper/store/piece_io.hpp"
#include "swapper/store/prefetcher.hpp"
#include "swapper/store/volume.hpp"

namespace swapline::store {

/// Runs `action`, and makes any error that it throws name `id`.
template <class Action>
decltype(auto) concerning(std::string_view id, Action&& action) {
  try {
    return action();
  } catch (const Error& error) {
    if (!error.id().empty()) throw;
    throw error.concerning(id);
  }
}

/// The bytes at which `count` elements from `first` lie in a tensor of `total`. Throws if they do
/// not lie within it, or if their type is not `stored`.
std::uint64_t checked_range(DType stored, std::uint64_t total, DType given, std::uint64_t first,
                            std::uint64_t count);

/// What `Tensors` does, on a volume of its own. Thread-safe.
class TensorStore {
 public:
  TensorStore(const StoreOptions& options, std::uint64_t staging_per_drive);
  TensorStore(const TensorStore&) = delete;
  TensorStore& operator=(const TensorStore&) = delete;
  ~TensorStore();

  /// `keep_alive` is held until the write has ended.
  Transfer put(std::span<const PutItem> batch, std::shared_ptr<void> keep_alive = {});
  Transfer put_range(const SwapId& id, std::uint64_t first, const ConstTensorView& values);
  /// With `first`, the batch has one item, which is a range.
  Transfer get(std::span<const GetItem> batch, std::optional<std::uint64_t> first = {});
  std::shared_ptr<Fetched> swap_in(const SwapId& id);
  void erase(const SwapId& id);

  /// Waits for all transfers, and returns a manifest of the tensors.
  Manifest settled_manifest();
  /// Replaces all tensors with those of `manifest`, and keeps the rest of it as `base`.
  void reset(Manifest manifest);

  /// Throws from a forked child, or if a failure is lasting or has gone unseen.
  void check();
  Stats stats() const;

  Volume volume;
  Catalog catalog;
  PieceIo io;
  Prefetcher prefetcher;

  /// For those who take checkpoints, who also hold `history_mutex` to use these.
  std::mutex history_mutex;
  Manifest base;                               // The newest checkpoint, less its tensors.
  std::optional<std::uint64_t> base_revision;  // The catalog's revision then.

 private:
  struct Writing;
  struct Reading;

  Transfer start_writing(std::shared_ptr<Writing> writing, aio::Movement movement);
  aio::Task write_slices(std::shared_ptr<Writing> writing, std::vector<aio::Slice> slices);
  aio::Task patch_piece(const TensorRecord& before, TensorRecord& after, std::uint64_t offset,
                        aio::Slice slice);
  aio::Task read_slices(std::shared_ptr<Reading> reading, std::vector<aio::Slice> slices);

  // Calls enter the catalog and the GPU's queue in one order, or two could wait for each other.
  std::mutex order_mutex_;
  aio::Turnstile patches_;
  std::atomic<std::uint64_t> hits_ = 0;
  std::atomic<std::uint64_t> misses_ = 0;
};

}  // namespace swapline::store
