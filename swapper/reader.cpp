#include "swapline/reader.hpp"

#include <fcntl.h>

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/optimizer/section.hpp"
#include "swapper/store/encoding.hpp"
#include "swapper/store/volume.hpp"

namespace swapline {
namespace {

using store::ManifestFile;
using store::ManifestKind;

bool has_writer(const std::filesystem::path& home) {
  const auto lock = home / store::lock_name;
  return store::file_exists(lock) && !aio::File(lock, O_RDONLY).lock(aio::LockKind::shared);
}

/// A running writer's newest manifest. Otherwise the one that resuming would use, if there is one.
ManifestFile choose_manifest(const std::filesystem::path& home, bool running) {
  std::vector<ManifestFile> files = store::list_manifests(home);
  const bool only_checkpoints =
      !running && std::ranges::count(files, ManifestKind::checkpoint, &ManifestFile::kind) > 0;
  std::erase_if(files, [&](const ManifestFile& file) {
    return file.kind == ManifestKind::retired ||
           (only_checkpoints && file.kind == ManifestKind::live);
  });
  if (files.empty())
    throw file_error(ErrorCode::missing_file, home, "holds a store's data, but no manifest");
  return files.back();
}

struct Pin {
  aio::File file;
  ManifestKind kind;
};

/// The writer may retire a manifest between its being listed and locked; then there is a newer one.
Pin pin_manifest(const std::filesystem::path& home, bool running) {
  constexpr int most_attempts = 100;
  for (int attempt = 1;; ++attempt) {
    try {
      const ManifestFile chosen = choose_manifest(home, running);
      aio::File file(home / chosen.name(), O_RDONLY);
      if (file.lock(aio::LockKind::shared) && !file.is_deleted())
        return {std::move(file), chosen.kind};
      throw file_error(ErrorCode::missing_file, file.path(), "was retired before it could be read");
    } catch (const Error& error) {
      if (error.code() != ErrorCode::missing_file || attempt == most_attempts) throw;
    }
  }
}

SwapInfo info_of(const store::TensorRecord& tensor) {
  return {.id = tensor.id,
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .count = count_of(tensor.shape)};
}

}  // namespace

class StoreReader::Impl {
 public:
  explicit Impl(const std::vector<std::filesystem::path>& paths)
      : engine(minimum_memory, minimum_memory, {.threads = 1}),
        drives(engine, store::checked_paths(paths), store::Access::read),
        running(has_writer(drives.home())),
        pin(pin_manifest(drives.home(), running)),
        manifest(drives.read_manifest(pin.file,
                                      [](const store::Location& location) {
                                        return std::make_shared<store::Extent>(location, nullptr);
                                      })),
        optimizer(optimizer::read_section(manifest)) {
    for (const store::ExtentRef& extent : manifest.all_extents()) drives.require_present(*extent);
  }

  aio::Engine engine;
  store::Drives drives;
  bool running;
  Pin pin;
  store::Manifest manifest;
  optimizer::SavedState optimizer;
};

StoreReader::StoreReader(const std::vector<std::filesystem::path>& paths)
    : impl_(aio::make_process_bound<Impl>(paths)) {}

StoreSummary StoreReader::summary() const {
  StoreSummary summary{.format_version = store::format_version,
                       .manifest = impl_->manifest.info,
                       .is_checkpoint = impl_->pin.kind == ManifestKind::checkpoint,
                       .has_writer = impl_->running,
                       .tiles = impl_->optimizer.layout.tiles.size(),
                       .stale_tiles = impl_->optimizer.stale_tiles,
                       .lifetime_bytes_written = impl_->manifest.lifetime_bytes_written,
                       .extra_bytes = impl_->manifest.extra.size()};
  for (const optimizer::Group& group : impl_->optimizer.layout.groups)
    summary.rules.push_back(group.rule);
  for (std::size_t drive = 0; drive < impl_->drives.count(); ++drive) {
    const aio::File& file = impl_->drives.file(drive);
    summary.drives.push_back({file.path().parent_path(), file.size()});
  }
  for (const store::ExtentRef& extent : impl_->manifest.all_extents()) {
    summary.drives[extent->drive].used_bytes += extent->size;
  }
  return summary;
}

std::vector<SwapInfo> StoreReader::list() const {
  const optimizer::Layout& layout = impl_->optimizer.layout;
  std::vector<SwapInfo> all;
  for (const optimizer::Parameter& parameter : layout.parameters) {
    const std::string& id = parameter.partition.empty() ? parameter.id : parameter.partition;
    if (all.empty() || all.back().id != id) all.push_back(layout.info(id));
  }
  auto tensors = impl_->manifest.tensors;
  std::ranges::sort(tensors, {}, &store::TensorRecord::id);
  for (const auto& tensor : tensors) all.push_back(info_of(*tensor));
  return all;
}

SwapInfo StoreReader::info(const SwapId& id) const {
  if (impl_->optimizer.layout.contains(id.text())) return impl_->optimizer.layout.info(id.text());
  const auto& tensors = impl_->manifest.tensors;
  const auto found = std::ranges::find(tensors, id.text(), &store::TensorRecord::id);
  if (found == tensors.end())
    fail_id(ErrorCode::unknown_id, id.text(), "the store has nothing with this ID");
  return info_of(**found);
}

}  // namespace swapline
