#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "aio/file.hpp"
#include "tests/simulator/dice.hpp"
#include "tests/support/support.hpp"

namespace swapline::simulator {

namespace fs = std::filesystem;
using testing::Bytes;

/// Real files below one directory, and a record of how little of them POSIX promises to keep.
///
/// - Syncing a file covers the changes to it that had ended when the sync began, but not its name.
/// - Syncing a directory covers the names in it, those of subdirectories too.
/// - A power cut keeps any subset of the rest. A rename is atomic; a write tears between sectors.
class Medium {
 public:
  static constexpr std::uint64_t sector_bytes = 512;

  explicit Medium(fs::path root) : root_(std::move(root)) {}

  std::int64_t read(const fs::path& path, std::uint64_t offset, std::span<std::byte> memory);
  void write(const fs::path& path, std::uint64_t offset, std::span<const std::byte> memory);
  /// Leaves each sector old, new or garbage.
  void tear(const fs::path& path, std::uint64_t offset, std::span<const std::byte> memory,
            Dice& dice);
  void resize(const fs::path& path, std::uint64_t size);
  void rename(const fs::path& from, const fs::path& to);
  /// Returns the errno.
  int remove(const fs::path& path);

  std::uint64_t now() const { return clock_; }
  void sync(const fs::path& path, std::uint64_t begun);
  /// As after a failed sync on Linux: some writes can still be read, but will never be saved.
  void forget_some_writes(const fs::path& path, Dice& dice);
  /// Takes note that code outside the seam has removed files, and synced their directory.
  void accept_removals(const fs::path& directory);
  void cut_power(Dice& dice);

  /// Flips one bit of one file.
  void rot(Dice& dice);
  /// Records that a range may not hold what was last written to it.
  void mark_damaged(const fs::path& path, std::uint64_t offset, std::uint64_t size);
  bool is_damaged(const fs::path& path, std::uint64_t offset = 0,
                  std::uint64_t size = 1ULL << 60U) const;
  bool has_damage() const;

 private:
  /// With no bytes, it sets the file's size to `offset`.
  struct Change {
    std::uint64_t time;
    std::uint64_t offset;
    Bytes bytes{};
  };

  struct Node {
    aio::File file;
    Bytes saved{};
    std::vector<Change> unsaved{};
    std::set<std::uint64_t> damaged_sectors{};
  };

  /// A creation has no `from`, and a removal no `to`.
  struct Rename {
    std::uint64_t time;
    fs::path from;
    fs::path to;
    std::shared_ptr<Node> node;
  };

  const std::shared_ptr<Node>& node_at(const fs::path& path);
  void save(const Rename& rename);
  static void save(const Change& change, Bytes& image);
  static Bytes image_after_cut(const Node& node, std::uint64_t percent_kept, Dice& dice);
  void drop_unsaved_directories(const fs::path& parent, std::uint64_t percent_kept, Dice& dice);

  fs::path root_;
  std::uint64_t clock_ = 0;
  std::map<fs::path, std::shared_ptr<Node>> names_;
  std::map<fs::path, std::shared_ptr<Node>> saved_names_;
  std::vector<Rename> unsaved_names_;
  std::set<fs::path> saved_directories_;
};

}  // namespace swapline::simulator
