#include "swapper/store/loss.hpp"

#include <algorithm>

#include "swapper/store/directory.hpp"
#include "swapper/store/drive_set.hpp"
#include "swapper/store/volume.hpp"

namespace swapline::store {

namespace fs = std::filesystem;

void throw_if_data_is_lost(const Error& error, const std::vector<fs::path>& paths) {
  const fs::path data = error.file();
  const bool is_missing = error.code() == ErrorCode::missing_file;
  if (data.filename() != data_name || !(is_missing || error.code() == ErrorCode::corrupt)) return;
  std::error_code ignored;
  const std::uint64_t size = is_missing ? 0 : fs::file_size(data, ignored);

  aio::Engine engine(minimum_memory, minimum_memory, {.threads = 1});
  for (const fs::path& home : checked_paths(paths)) {
    std::optional<Manifest> newest = newest_readable_manifest(engine, home, true);
    if (!newest) continue;
    const std::vector<std::string>& hints = newest->drive_paths;
    const auto drive = data.parent_path() == home
                           ? 0
                           : std::ranges::find(hints, data.parent_path().native()) - hints.begin();
    const auto is_lost = [&](const ExtentRef& at) {
      return at->drive == drive && at->end() > size;
    };
    for (const auto& tensor : newest->tensors) {
      if (std::ranges::any_of(tensor->extents, is_lost)) throw error.concerning(tensor->id);
    }
    const std::vector<ExtentRef> extents = newest->all_extents();
    if (const auto lost = std::ranges::find_if(extents, is_lost); lost != extents.end())
      throw SectionLoss(error, std::make_shared<Manifest>(std::move(*newest)), *lost);
  }
}

}  // namespace swapline::store
