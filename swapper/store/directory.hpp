#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "aio/engine.hpp"

// The names in a store's directory, and whole-file operations on them.
namespace swapline::store {

inline constexpr std::string_view data_name = "swapline.data";
inline constexpr std::string_view lock_name = "swapline.lock";
inline constexpr std::string_view draft_name = "swapline.draft";
inline constexpr std::string_view live_draft_name = "swapline.live-draft";
inline constexpr std::string_view removal_name = "swapline.removing";

enum class ManifestKind {
  checkpoint,
  live,     // Unsynced, for inspection only.
  retired,  // No longer wanted, but a reader has it pinned.
};

struct ManifestFile {
  ManifestKind kind;
  std::uint64_t number;

  std::string name() const;
};

/// Oldest first.
std::vector<ManifestFile> list_manifests(const std::filesystem::path& directory);

/// The names in a directory; none if it does not exist.
std::vector<std::filesystem::directory_entry> list_directory(
    const std::filesystem::path& directory);

bool file_exists(const std::filesystem::path& path);

/// Creates a directory and its parents. With `durable`, and no store there, syncs their names.
void make_directory(aio::Engine& engine, const std::filesystem::path& path, bool durable);

void sync_file(aio::Engine& engine, const aio::File& file);
void sync_directory(aio::Engine& engine, const std::filesystem::path& directory);
void rename_file(aio::Engine& engine, const std::filesystem::path& from,
                 const std::filesystem::path& to);
void remove_file(aio::Engine& engine, const std::filesystem::path& path);

/// Removes a store's files, and then each directory that has nothing else in it. A marker comes
/// first and goes last, so that what a crash leaves is not taken for a damaged store.
void remove_store(aio::Engine& engine, std::vector<std::filesystem::path> directories);
bool is_being_removed(const std::vector<std::filesystem::path>& directories);

/// The first `size` bytes of a file that was opened without O_DIRECT.
std::string read_start(aio::Engine& engine, const aio::File& file, std::uint64_t size);

/// Makes `path` appear with all of `bytes` or not at all. With `durable`, it survives a power cut.
void publish_file(aio::Engine& engine, const std::filesystem::path& path, std::string_view bytes,
                  bool durable);

}  // namespace swapline::store
