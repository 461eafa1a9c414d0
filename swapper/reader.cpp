#include "swapline/reader.hpp"

#include <algorithm>

#include "swapper/optimizer/saved_job.hpp"
#include "swapper/optimizer/saved_tile.hpp"

namespace swapline {

using optimizer::SavedStore;
using optimizer::Tile;

class StoreReader::Impl {
 public:
  Impl(const std::vector<std::filesystem::path>& paths, const ReaderOptions& options)
      : engine(options.memory, options.memory, options.io),
        job(engine, optimizer::find_job(paths), {options.checkpoint}, optimizer::Scope::fitting) {
    for (const SavedStore& rank : job.ranks) rank.require_present();
  }

  aio::Engine engine;
  optimizer::SavedJob job;
};

StoreReader::StoreReader(const std::vector<std::filesystem::path>& paths,
                         const ReaderOptions& options)
    : impl_(aio::make_process_bound<Impl>(paths, options)) {}

StoreSummary StoreReader::summary() const { return impl_->job.summary(); }

std::vector<SwapInfo> StoreReader::list() const { return impl_->job.list(); }

SwapInfo StoreReader::info(const SwapId& id) const { return impl_->job.info(id.text()); }

bool StoreReader::contains(const SwapId& id) const { return impl_->job.contains(id.text()); }

std::vector<std::string> StoreReader::fields(const SwapId& id) const {
  std::vector<std::string> fields = info(id).fields;
  fields.emplace(fields.begin(), weights_field);
  std::erase_if(fields, [&](const std::string& field) {
    return impl_->job.any_tile(id.text(), [&](const SavedStore& rank, const Tile& tile) {
      return lacks_weights(rank, tile, field) || lacks_rule(rank, tile, field);
    });
  });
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
