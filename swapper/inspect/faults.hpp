#pragma once

#include <map>

#include "swapper/inspect/runs.hpp"
#include "swapper/inspect/survey.hpp"

namespace swapline::inspect {

/// The extents of some manifests that cannot be read, or that fail their checksums.
class Faults {
 public:
  /// Reads each extent once, however many of the manifests name it.
  Faults(aio::Engine& engine, std::span<const Share* const> shares, const Settings& settings);

  std::uint64_t bytes_checked() const { return bytes_checked_; }
  /// Each ID of this manifest that a fault strikes. A damaged tile strikes all of its parameters.
  std::vector<Damage> in(const Share& share) const;

 private:
  using Key = std::pair<const store::Drives*, decltype(store::order_of({}))>;

  aio::Task check(Run run, std::byte* memory);
  void add(const store::Drives& drives, const store::Location& extent, const Error& error);

  std::mutex mutex_;
  std::map<Key, std::string> problems_;
  std::uint64_t bytes_checked_ = 0;
};

}  // namespace swapline::inspect
