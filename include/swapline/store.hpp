#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "swapline/checkpoint.hpp"
#include "swapline/io.hpp"
#include "swapline/stats.hpp"
#include "swapline/swap_id.hpp"
#include "swapline/tensor.hpp"

namespace swapline {

namespace store {
class TensorStore;
}

struct StoreOptions {
  std::vector<std::filesystem::path> paths;  // One directory for each drive, in any order.
  std::uint64_t memory = default_memory;
  /// If false, the store is a private subdirectory of each path, removed on close.
  bool durable = true;
  Retention keep{};
  IoOptions io{};
};

struct TensorInfo {
  DType dtype;
  Shape shape;
};

struct PutItem {
  SwapId id;
  ConstTensorView tensor;
};

struct GetItem {
  SwapId id;
  TensorView tensor;
};

/// A whole tensor in the store's own memory, from `swap_in`. Dropping it writes nothing.
struct SwappedTensor {
  SwapId id;
  TensorView view;
  std::shared_ptr<void> memory;
};

/// Tensors by ID, on one or more drives, checksummed. Thread-safe.
///
/// Calls take effect in the order in which they are made: a `get` sees an earlier `put` without a
/// wait between them. A `put` that fails leaves the previous value.
class Tensors {
 public:
  /// Adds or replaces.
  Transfer put(const SwapId& id, const ConstTensorView& tensor);
  Transfer put(std::span<const PutItem> batch);

  /// `out` has the stored type, and either the stored shape or one dimension of the same count.
  Transfer get(const SwapId& id, const TensorView& out);
  Transfer get(std::span<const GetItem> batch);

  /// Part of an existing tensor, from the flat element index `first`.
  Transfer put_range(const SwapId& id, std::uint64_t first, const ConstTensorView& values);
  Transfer get_range(const SwapId& id, std::uint64_t first, const TensorView& out);

  /// Reads ahead into spare memory, in order, as room allows. It never delays a `get`. Once a
  /// later prefetch has been used, unused earlier ones give up their room when it is needed.
  void prefetch(const SwapId& id);
  void drop_prefetches();

  /// Lends a tensor from the memory budget, to be changed in place and given to `swap_out`.
  SwappedTensor swap_in(const SwapId& id);
  void swap_out(SwappedTensor tensor);  // Returns at once; the write goes on in the background.

  void erase(const SwapId& id);
  bool contains(const SwapId& id) const;
  TensorInfo info(const SwapId& id) const;
  std::vector<SwapId> ids() const;  // Sorted.

  /// Waits for every transfer, detached ones too.
  void wait_all();

 protected:
  explicit Tensors(std::shared_ptr<store::TensorStore> tensors) : tensors_(std::move(tensors)) {}
  Tensors(Tensors&&) noexcept = default;
  friend class OptimizerSwapper;
  friend class SafetensorsReader;

  /// Throws if closed, or if a failure has gone unseen.
  store::TensorStore& checked() const;

  std::shared_ptr<store::TensorStore> tensors_;
};

/// Opens or creates a store. One process at a time may have a durable store open.
class Store : public Tensors {
 public:
  explicit Store(const StoreOptions& options);
  Store(Store&&) noexcept = default;
  Store& operator=(Store&&) = delete;
  /// Like `close`, but it cannot report an error, and does not commit while an exception unwinds.
  ~Store();

  /// Makes all earlier calls durable, atomically, as a checkpoint. Reopening yields the newest.
  void commit(const CheckpointOptions& options = {});
  std::string extra() const;  // Of the newest checkpoint.

  std::vector<CheckpointInfo> checkpoints() const;  // Oldest first.
  /// Returns to a checkpoint, and deletes those after it. If it is damaged, nothing changes.
  void roll_back(const CheckpointId& checkpoint);
  /// Refuses the only one, and the newest if the one before it is damaged.
  void delete_checkpoint(const CheckpointId& checkpoint);

  /// Commits if anything has changed, and lets go of the files. No other call may be under way.
  void close();

  /// Closes without committing.
  void abandon() { tensors_.reset(); }

  Stats stats() const;
  IoReport report() const;

 private:
  int exceptions_at_start_;
};

/// Returns a closed store to a checkpoint, and deletes those after it. This works where opening
/// does not, because the newest checkpoint is damaged.
void roll_back(const std::vector<std::filesystem::path>& paths, const CheckpointId& checkpoint);

}  // namespace swapline
