#pragma once

#include <optional>
#include <string>
#include <vector>

#include "swapline/checkpoint.hpp"
#include "tests/simulator/workload.hpp"

namespace swapline::simulator {

/// Which checkpoints a store must have, and which it may have, from what it was asked and what it
/// answered. At most one request is in doubt at a time.
class Ledger {
 public:
  struct Entry {
    std::uint64_t number = 0;  // 0 until it has been seen.
    std::string name{};
    std::string extra{};
    Story story{};
    bool required = false;
    bool unreadable = false;  // Retention neither counts nor removes these.
  };

  explicit Ledger(Retention keep) : keep_(keep) {}

  void request_checkpoint(const CheckpointOptions& options, const Story& story);
  void request_removal(std::uint64_t first, std::uint64_t last = UINT64_MAX);
  void acknowledge();

  /// Checks what a store lists, and from then on requires exactly that.
  void reconcile(const std::vector<CheckpointInfo>& listed);
  const std::vector<Entry>& entries() const { return entries_; }

  std::string encode() const;
  void decode(std::string_view bytes);

 private:
  void release_superseded();

  Retention keep_;
  std::vector<Entry> entries_;
};

}  // namespace swapline::simulator
