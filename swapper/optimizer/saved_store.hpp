#pragma once

#include <optional>
#include <span>
#include <unordered_map>

#include "swapline/reader.hpp"
#include "swapper/optimizer/job_folder.hpp"
#include "swapper/optimizer/section.hpp"
#include "swapper/store/directory.hpp"
#include "swapper/store/piece_io.hpp"

namespace swapline::optimizer {

/// Which manifest to read. With nothing set: a running writer's newest, and otherwise the one that
/// resuming would use.
struct ManifestChoice {
  std::optional<CheckpointId> checkpoint{};
  std::optional<CheckpointKey> key{};
  unsigned rank = 0;                // Whose key it is.
  bool prefers_checkpoint = false;  // To a running writer's newer step, if there is any.
};

/// One store at one moment, read-only. A writer keeps that moment's data while this lives.
class SavedStore {
 public:
  /// Throws `unknown_id` if no checkpoint matches.
  SavedStore(aio::Engine& shared, const Paths& paths, const ManifestChoice& choice);

  const store::TensorRecord* find_tensor(const std::string& id) const;
  std::vector<const store::TensorRecord*> sorted_tensors() const;
  SwapInfo info(const std::string& id) const;
  SwapInfo info_of(const store::TensorRecord& tensor) const;
  /// Whether the manifest gives the weights of a tile. A running writer's may not.
  bool has_weights(const Tile& tile) const;

  /// Throws, naming an ID, if a data file ends before the data does.
  void require_present() const;
  void read(std::span<const FieldRead> items);

  aio::Engine& engine;
  store::Drives drives;
  const bool has_writer;
  store::ManifestKind kind = store::ManifestKind::checkpoint;
  store::Manifest manifest;
  SavedState optimizer;
  /// Gives a tile's snapshot, rather than an error, if its log needs a rule that is not here.
  bool skips_foreign_logs = false;

 private:
  void choose(const ManifestChoice& choice);
  void pin(const store::ManifestFile& file);

  std::optional<aio::File> pin_;
  store::PieceIo io_;
  mutable std::unordered_map<std::string_view, const store::TensorRecord*> tensor_index_;
};

/// A tensor may have the ID of a parameter. Readers then know it as "tensors/ID".
std::string id_of(const store::TensorRecord& tensor, const Layout& layout);

/// "number 7".
std::string describe(const ManifestChoice& choice);
bool is_running(const std::filesystem::path& home);

/// The checkpoints of a store, newest first.
std::vector<store::ManifestFile> list_checkpoints(const std::filesystem::path& home);

}  // namespace swapline::optimizer
