#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "aio/operations.hpp"
#include "swapper/store/manifest.hpp"

namespace swapline::store {

/// One value of a tensor. While `writer` is set, its extents may not be read before that ends.
struct Version {
  std::shared_ptr<const TensorRecord> record;
  std::shared_ptr<aio::Operation> writer{};
};

/// The current version of each tensor, including those that are still being written. Thread-safe.
class Catalog {
 public:
  void reset(const std::vector<std::shared_ptr<const TensorRecord>>& tensors);

  /// Throws `unknown_id`.
  Version find(const std::string& id) const;
  bool contains(const std::string& id) const;
  void erase(const std::string& id);

  using Records = std::vector<std::shared_ptr<TensorRecord>>;

  /// Makes `records` current. Returns the ticket for `end_writes`.
  std::uint64_t begin_writes(const Records& records, const std::shared_ptr<aio::Operation>& writer);
  /// On failure each tensor returns to its last written value, unless it has changed again since.
  void end_writes(const Records& records, std::uint64_t ticket, bool succeeded);

  /// The last value of each tensor that is completely written.
  std::vector<std::shared_ptr<const TensorRecord>> written() const;
  std::vector<std::string> ids() const;

  /// Differs after any change.
  std::uint64_t revision() const;

 private:
  struct Slot {
    Version current;  // Empty if the tensor's only writes have failed.
    std::shared_ptr<const TensorRecord> written{};
    std::uint64_t written_ticket = 0;  // Writes that began before this no longer count.
  };

  mutable std::mutex mutex_;
  std::unordered_map<std::string, Slot> slots_;
  std::uint64_t revision_ = 0;
};

}  // namespace swapline::store
