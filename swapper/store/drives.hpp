#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "aio/engine.hpp"
#include "swapper/store/load_meter.hpp"
#include "swapper/store/manifest.hpp"

namespace swapline::store {

enum class Access {
  read,
  write,    // Needs an existing store.
  create,   // Opens a store, or creates one.
  scratch,  // Creates one without syncing.
};

/// The data files of one store, in the store's own order, whatever the order of `directories`.
/// A writer holds their locks. Thread-safe.
class Drives {
 public:
  Drives(aio::Engine& engine, const std::vector<std::filesystem::path>& directories, Access access);
  Drives(const Drives&) = delete;
  Drives& operator=(const Drives&) = delete;
  ~Drives();

  std::size_t count() const { return drives_.size(); }
  const aio::File& file(std::size_t drive) const { return drives_[drive]->file; }
  std::vector<double> shares() const { return meter_.shares(); }
  /// The longest request that suits any of them.
  std::size_t run_size(bool in_place) const;
  const StoreId& store_id() const { return store_id_; }

  /// The first drive's directory, which holds the manifests.
  std::filesystem::path home() const { return file(0).path().parent_path(); }
  std::vector<std::string> paths() const;

  /// Reads and checks a manifest of this store.
  Manifest read_manifest(const aio::File& manifest, const AdoptExtent& adopt) const;

  /// Moves whole blocks. A read may find the last `optional_tail` bytes missing.
  aio::Task transfer(Direction direction, std::size_t drive, std::uint64_t offset,
                     std::span<std::byte> memory, std::size_t optional_tail = 0);

  /// Reads an extent that starts on a block into aligned memory, rounded up to blocks, and checks
  /// it.
  aio::Task read(ExtentRef extent, std::byte* memory);
  void verify(const Location& location, const std::byte* data) const;

  /// Throws if the data file ends before this extent does.
  void require_present(const Location& location) const;

  Capability direct_io() const;

 private:
  struct Drive {
    explicit Drive(aio::File opened) : file(std::move(opened)), size_at_open(file.size()) {}
    aio::File file;
    std::uint64_t size_at_open;
  };

  aio::Engine& engine_;
  StoreId store_id_{};
  std::vector<aio::File> locks_;
  std::vector<std::unique_ptr<Drive>> drives_;
  LoadMeter meter_;
};

}  // namespace swapline::store
