#include "swapper/optimizer/saved_store.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>

#include "aio/fail.hpp"
#include "swapper/optimizer/saved_tile.hpp"
#include "swapper/optimizer/schedule.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline::optimizer {
namespace {

using store::ManifestFile;
using store::ManifestKind;

constexpr std::string_view shadowed_prefix = "tensors/";

ManifestFile newest_manifest(const std::filesystem::path& home, bool running,
                             bool prefers_checkpoint) {
  std::vector<ManifestFile> files = store::list_manifests(home);
  const bool only_checkpoints = std::ranges::any_of(files, [&](const ManifestFile& file) {
    return file.kind == ManifestKind::checkpoint &&
           (!running || (prefers_checkpoint && file.number > 0));
  });
  std::erase_if(files, [&](const ManifestFile& file) {
    return file.kind == ManifestKind::retired ||
           (only_checkpoints && file.kind == ManifestKind::live);
  });
  if (files.empty())
    throw file_error(ErrorCode::missing_file, home, "holds a store's data, but no manifest");
  return files.back();
}

void add_pieces(std::vector<store::Piece>& pieces, const store::TensorRecord& tensor,
                const FieldRead& item) {
  if (item.field != weights_field) {
    fail(ErrorCode::invalid_argument, "it is a tensor, which has no field {}",
         in_quotes(item.field));
  }
  const std::uint64_t start = store::checked_range(tensor.dtype, count_of(tensor.shape),
                                                   item.out.dtype, item.first, item.out.count());
  for (std::uint64_t done = 0; done < item.out.bytes(); done += pieces.back().size) {
    const std::uint64_t skip = (start + done) % store::piece_bytes;
    pieces.push_back({static_cast<std::byte*>(item.out.data) + done,
                      std::min(item.out.bytes() - done, store::piece_bytes - skip), &tensor.id,
                      tensor.extents[(start + done) / store::piece_bytes].get(), skip});
  }
}

}  // namespace

bool is_running(const std::filesystem::path& home) {
  const auto lock = home / store::lock_name;
  return store::file_exists(lock) && !aio::File(lock, O_RDONLY).lock(aio::LockKind::shared);
}

std::string describe(const ManifestChoice& choice) {
  if (choice.key) return "that the other ranks have";
  if (const auto* name = std::get_if<std::string>(&*choice.checkpoint))
    return "named " + in_quotes(*name);
  return fmt::format("number {}", std::get<std::uint64_t>(*choice.checkpoint));
}

std::string id_of(const store::TensorRecord& tensor, const Layout& layout) {
  return layout.contains(tensor.id) ? std::string(shadowed_prefix) + tensor.id : tensor.id;
}

std::vector<ManifestFile> list_checkpoints(const std::filesystem::path& home) {
  std::vector<ManifestFile> files = store::list_manifests(home);
  std::erase_if(files, [](const ManifestFile& file) {
    return file.kind != ManifestKind::checkpoint || file.number == 0;
  });
  std::ranges::reverse(files);
  return files;
}

SavedStore::SavedStore(aio::Engine& shared, const Paths& paths, const ManifestChoice& choice)
    : engine(shared),
      drives(engine, paths, store::Access::read),
      has_writer(is_running(drives.home())),
      io_(engine, drives, nullptr) {
  // The writer may retire a manifest between its being listed and locked; then there is a newer
  // one.
  constexpr int most_attempts = 100;
  for (int attempt = 1; !pin_; ++attempt) {
    try {
      choose(choice);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::missing_file || attempt == most_attempts) throw;
      pin_.reset();
    }
  }
  optimizer = read_section(manifest);
}

void SavedStore::choose(const ManifestChoice& choice) {
  if (!choice.checkpoint && !choice.key)
    return pin(newest_manifest(drives.home(), has_writer, choice.prefers_checkpoint));
  const bool by_number =
      choice.checkpoint && std::holds_alternative<std::uint64_t>(*choice.checkpoint);
  std::exception_ptr damage;
  for (const ManifestFile& file : list_checkpoints(drives.home())) {
    if (by_number && choice.checkpoint != CheckpointId(file.number)) continue;
    try {
      pin(file);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::corrupt) throw;
      damage = std::current_exception();
      continue;
    }
    const bool has_name =
        !manifest.info.name.empty() && choice.checkpoint == CheckpointId(manifest.info.name);
    if (by_number || has_name || (choice.key && choice.key == key_of(manifest, choice.rank)))
      return;
  }
  if (damage) std::rethrow_exception(damage);  // That may be the one.
  throw file_error(ErrorCode::unknown_id, drives.home(), "has no checkpoint " + describe(choice));
}

void SavedStore::pin(const ManifestFile& file) {
  aio::File& opened = pin_.emplace(drives.home() / file.name(), O_RDONLY);
  if (!opened.lock(aio::LockKind::shared) || opened.is_deleted()) {
    throw file_error(ErrorCode::missing_file, opened.path(), "was retired before it could be read");
  }
  kind = file.kind;
  manifest = drives.read_manifest(opened, store::unowned_extent);
  if (manifest.info.number != file.number)
    throw file_error(ErrorCode::corrupt, opened.path(), "has been renamed");
}

const store::TensorRecord* SavedStore::find_tensor(const std::string& id) const {
  if (tensor_index_.empty()) {
    tensor_index_.reserve(manifest.tensors.size());
    for (const auto& tensor : manifest.tensors) tensor_index_.emplace(tensor->id, tensor.get());
  }
  auto found = tensor_index_.find(id);
  if (found == tensor_index_.end() && id.starts_with(shadowed_prefix) &&
      optimizer.layout.contains(id.substr(shadowed_prefix.size()))) {
    found = tensor_index_.find(std::string_view(id).substr(shadowed_prefix.size()));
  }
  return found != tensor_index_.end() ? found->second : nullptr;
}

std::vector<const store::TensorRecord*> SavedStore::sorted_tensors() const {
  // Most comparisons are settled by the first bytes, which spares them a cache miss for each ID.
  struct Keyed {
    std::array<std::uint64_t, 2> start;
    const store::TensorRecord* tensor;
  };
  std::vector<Keyed> keyed(manifest.tensors.size());
  std::ranges::transform(manifest.tensors, keyed.begin(), [](const auto& tensor) {
    Keyed one{{}, tensor.get()};
    tensor->id.copy(reinterpret_cast<char*>(one.start.data()), sizeof one.start);
    for (std::uint64_t& word : one.start) word = std::byteswap(word);
    return one;
  });
  std::ranges::sort(keyed, [](const Keyed& one, const Keyed& other) {
    return std::tie(one.start[0], one.start[1], one.tensor->id) <
           std::tie(other.start[0], other.start[1], other.tensor->id);
  });
  std::vector<const store::TensorRecord*> sorted(keyed.size());
  std::ranges::transform(keyed, sorted.begin(), &Keyed::tensor);
  return sorted;
}

SwapInfo SavedStore::info_of(const store::TensorRecord& tensor) const {
  return {.id = id_of(tensor, optimizer.layout),
          .dtype = tensor.dtype,
          .shape = tensor.shape,
          .count = count_of(tensor.shape)};
}

SwapInfo SavedStore::info(const std::string& id) const {
  if (optimizer.layout.contains(id)) return optimizer.layout.info(id);
  const store::TensorRecord* tensor = find_tensor(id);
  if (tensor == nullptr) fail_id(ErrorCode::unknown_id, id, "the store has nothing with this ID");
  return info_of(*tensor);
}

bool SavedStore::has_weights(const Tile& tile) const {
  return kind == ManifestKind::checkpoint || tile.weights.extent ||
         (tile.has_master && tile.state.extent);
}

void SavedStore::require_present() const {
  for (const auto& tensor : manifest.tensors) {
    store::concerning(tensor->id, [&] {
      for (const store::ExtentRef& extent : tensor->extents) drives.require_present(*extent);
    });
  }
  for (const Tile& tile : optimizer.layout.tiles) {
    try {
      for (const store::ExtentRef& extent : tile.saved_extents()) drives.require_present(*extent);
    } catch (const Error& error) {
      throw optimizer.layout.about(tile, error);
    }
  }
}

void SavedStore::read(std::span<const FieldRead> items) {
  const Layout& layout = optimizer.layout;
  std::vector<store::Piece> pieces;
  std::vector<Touch> touches;
  for (const FieldRead& item : items) {
    const std::string& id = item.id.text();
    store::concerning(id, [&] {
      if (!item.out.place.on_host())
        fail(ErrorCode::invalid_argument, "a reader fills host memory only");
      engine.devices.check_memory(item.out.place, item.out.data, item.out.bytes());
      if (const auto* tensor = layout.contains(id) ? nullptr : find_tensor(id))
        return add_pieces(pieces, *tensor, item);
      for (Touch touch : layout.locate(layout.find(id), item.first, item.out.count())) {
        touch.tag = &item - items.data();
        check_request(*this, touch, item);
        touches.push_back(touch);
      }
    });
  }
  aio::run_blocking(io_.read(std::move(pieces)));
  const std::vector<std::vector<Touch>> tiles = by_tile(touches);
  aio::run_blocking(engine.workers.for_each(tiles.size(), lanes_of(engine), [&](std::size_t index) {
    return naming_tile(layout, *tiles[index].front().segment.tile,
                       read_saved_tile(*this, tiles[index], items));
  }));
}

}  // namespace swapline::optimizer
