#include "swapline/reader.hpp"

#include <algorithm>

#include "swapper/optimizer/saved_job.hpp"
#include "swapper/store/volume.hpp"

namespace swapline {

using optimizer::SavedStore;
using optimizer::Tile;

class StoreReader::Impl {
 public:
  Impl(const std::vector<std::filesystem::path>& paths, const ReaderOptions& options)
      : engine(options.memory, options.memory, options.io),
        job(engine, store::checked_paths(paths), {options.checkpoint}, optimizer::Scope::fitting) {
    for (const SavedStore& rank : job.ranks) rank.require_present();
  }

  aio::Engine engine;
  optimizer::SavedJob job;
};

StoreReader::StoreReader(const std::vector<std::filesystem::path>& paths,
                         const ReaderOptions& options)
    : impl_(aio::make_process_bound<Impl>(paths, options)) {}

StoreSummary StoreReader::summary() const {
  const SavedStore& first = impl_->job.ranks.front();
  StoreSummary summary{.format_version = first.manifest.version,
                       .manifest = first.manifest.info,
                       .is_checkpoint = first.kind == store::ManifestKind::checkpoint,
                       .has_writer = first.has_writer,
                       .ranks = optimizer::rank_count_of(first.manifest)};
  for (const optimizer::Group& group : first.optimizer.layout.groups)
    summary.rules.push_back(group.rule);
  for (const SavedStore& rank : impl_->job.ranks) {
    const std::deque<Tile>& tiles = rank.optimizer.layout.tiles;
    summary.tiles += tiles.size();
    summary.stale_tiles +=
        std::ranges::count_if(tiles, [](const Tile& tile) { return tile.state.dirty; });
    summary.lifetime_bytes_written += rank.manifest.lifetime_bytes_written;
    summary.extra_bytes += rank.manifest.extra.size();
    const std::size_t base = summary.drives.size();
    for (std::size_t drive = 0; drive < rank.drives.count(); ++drive) {
      const aio::File& file = rank.drives.file(drive);
      summary.drives.push_back({file.path().parent_path(), file.size()});
    }
    for (const store::ExtentRef& extent : rank.manifest.all_extents()) {
      summary.drives[base + extent->drive].used_bytes += extent->size;
    }
  }
  return summary;
}

std::vector<SwapInfo> StoreReader::list() const { return impl_->job.list(); }

SwapInfo StoreReader::info(const SwapId& id) const { return impl_->job.info(id.text()); }

bool StoreReader::contains(const SwapId& id) const { return impl_->job.contains(id.text()); }

std::vector<std::string> StoreReader::fields(const SwapId& id) const {
  std::vector<std::string> fields = info(id).fields;
  const auto lacks_weights = [](const SavedStore& rank, const Tile& tile) {
    return !rank.has_weights(tile);
  };
  if (impl_->job.any_tile(id.text(), lacks_weights)) {
    std::erase(fields, "master");
  } else {
    fields.emplace(fields.begin(), weights_field);
  }
  return fields;
}

bool StoreReader::is_stale(const SwapId& id) const {
  return impl_->job.any_tile(id.text(),
                             [](const SavedStore&, const Tile& tile) { return tile.state.dirty; });
}

void StoreReader::read(std::span<const FieldRead> items) const {
  impl_->engine.home.require();
  impl_->job.read(items);
}

}  // namespace swapline
