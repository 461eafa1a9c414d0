#pragma once

#include <list>

#include "swapline/stats.hpp"
#include "swapline/store.hpp"
#include "swapper/store/history.hpp"
#include "swapper/store/scratch.hpp"

namespace swapline::store {

/// A store's files, open for writing, and the engine that moves their bytes.
class Volume {
 public:
  /// `staging_per_drive` is a wish, which a small budget cuts down.
  Volume(const StoreOptions& options, std::uint64_t staging_per_drive, bool may_create = true);

  Stats stats() const;
  IoReport report();

  aio::Engine engine;

 private:
  std::vector<std::filesystem::path> prepare_directories(const StoreOptions& options,
                                                         bool may_create);

  std::list<ScratchDirectory> scratch_;

 public:
  Drives drives;
  Space space;
  History history;
};

/// `paths` made absolute. Throws if there are none, too many, or an empty one.
std::vector<std::filesystem::path> checked_paths(const std::vector<std::filesystem::path>& paths);

}  // namespace swapline::store
