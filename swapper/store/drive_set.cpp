#include "swapper/store/drive_set.hpp"

#include <fcntl.h>

#include <algorithm>
#include <optional>
#include <random>

#include "aio/fail.hpp"
#include "swapper/store/checksum.hpp"
#include "swapper/store/directory.hpp"
#include "swapper/store/encoding.hpp"

namespace swapline::store {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view data_magic = "SWPLDATA";

struct Header {
  StoreId store_id;
  std::size_t index;
  std::size_t drive_count;
};

struct Candidate {
  fs::path directory;
  std::optional<Header> header{};
  bool has_data = false;
  bool has_manifests = false;
};

Candidate examine(aio::Engine& engine, const fs::path& directory) {
  Candidate candidate{.directory = directory, .has_manifests = !list_manifests(directory).empty()};
  const fs::path path = directory / data_name;
  if (!file_exists(path)) {
    if (!candidate.has_manifests) return candidate;
    throw file_error(ErrorCode::missing_file, path,
                     "is missing, though the store's manifests are there");
  }
  const aio::File file(path, O_RDONLY);
  const std::string block = read_start(engine, file, block_bytes);
  Decoder in(unseal(data_magic, block, path), path);
  Header header{in.fixed<StoreId>(), 0, 0};
  header.drive_count = in.number_below(most_drives + 1);
  header.index = in.number_below(header.drive_count);
  in.finish();
  candidate.header = header;
  candidate.has_data = file.size() > block_bytes;
  return candidate;
}

/// Whether the directories hold nothing, or only what an interrupted `create` leaves. That makes
/// the first drive first and the manifest last.
bool is_unborn(const std::vector<Candidate>& candidates) {
  const auto first = std::ranges::find_if(
      candidates, [](const Candidate& one) { return one.header && one.header->index == 0; });
  return std::ranges::all_of(candidates, [&](const Candidate& one) {
    if (!one.header) return true;
    return !one.has_data && !one.has_manifests && first != candidates.end() &&
           one.header->store_id == first->header->store_id;
  });
}

void create(aio::Engine& engine, const std::vector<fs::path>& directories, bool durable) {
  Manifest manifest;
  std::random_device entropy;
  std::ranges::generate(manifest.store_id, std::ref(entropy));
  for (auto directory = directories.rbegin(); directory != directories.rend(); ++directory) {
    remove_file(engine, *directory / data_name);
    // Otherwise a power cut could leave the headers of two attempts, or one without the first.
    if (durable && directories.size() > 1) sync_directory(engine, *directory);
  }
  for (const fs::path& directory : directories) {
    Encoder out;
    out.fixed(manifest.store_id);
    out.number(directories.size());
    out.number(manifest.drive_paths.size());
    std::string block = seal(data_magic, out.bytes);
    block.resize(block_bytes);
    publish_file(engine, directory / data_name, block, durable);
    manifest.drive_paths.push_back(directory);
  }
  // An empty first manifest, so that a store without any is known to have lost them.
  manifest.info.unix_seconds = std::time(nullptr);
  const ManifestFile file{durable ? ManifestKind::checkpoint : ManifestKind::live, 0};
  publish_file(engine, directories.front() / file.name(), encode_manifest(manifest), durable);
}

/// The directories that the newest readable manifest in `home` remembers.
std::vector<std::string> remembered_paths(aio::Engine& engine, const fs::path& home) {
  return newest_readable_manifest(engine, home, false).value_or(Manifest{}).drive_paths;
}

[[noreturn]] void fail_missing_drive(aio::Engine& engine, const DriveSet& drives,
                                     std::size_t index) {
  std::string message = fmt::format("drive {} of this store's {} is not among the paths given",
                                    index + 1, drives.directories.size());
  std::string file;
  if (index > 0) {
    const std::vector<std::string> remembered = remembered_paths(engine, drives.directories[0]);
    if (index < remembered.size()) file = fs::path(remembered[index]) / data_name;
  }
  if (!file.empty()) message += fmt::format("; its data was last in {}", in_quotes(file));
  throw Error(ErrorCode::missing_file, message, {.file = file});
}

DriveSet arrange(aio::Engine& engine, const std::vector<Candidate>& candidates) {
  const Candidate& known =
      *std::ranges::find_if(candidates, [](auto& one) { return !!one.header; });
  DriveSet drives{known.header->store_id, std::vector<fs::path>(known.header->drive_count)};
  for (const Candidate& one : candidates) {
    if (!one.header) continue;
    const bool belongs = one.header->store_id == drives.store_id &&
                         one.header->drive_count == drives.directories.size();
    if (!belongs || !drives.directories[one.header->index].empty()) {
      const fs::path& other = belongs ? drives.directories[one.header->index] : known.directory;
      throw file_error(
          ErrorCode::layout_mismatch, one.directory,
          fmt::format("holds {} {}", belongs ? "the same drive as" : "another store than",
                      in_quotes(other.native())));
    }
    drives.directories[one.header->index] = one.directory;
  }
  for (std::size_t index = 0; index < drives.directories.size(); ++index) {
    if (drives.directories[index].empty()) fail_missing_drive(engine, drives, index);
  }
  for (const Candidate& one : candidates) {
    if (one.header) continue;
    throw file_error(ErrorCode::layout_mismatch, one.directory,
                     fmt::format("is not one of this store's {} drives, which are fixed when it is "
                                 "created",
                                 drives.directories.size()));
  }
  return drives;
}

}  // namespace

Manifest read_manifest_file(aio::Engine& engine, const aio::File& file, const AdoptExtent& adopt) {
  const std::uint64_t size = file.size();
  if (size > largest_manifest) {
    throw file_error(ErrorCode::corrupt, file.path(), "is larger than any manifest");
  }
  return decode_manifest(read_start(engine, file, size), file.path(), adopt);
}

bool ends_in_its_checksum(aio::Engine& engine, const aio::File& manifest) {
  const std::string bytes = read_start(engine, manifest, manifest.size());
  const std::size_t covered = bytes.size() - sizeof(std::uint64_t);
  return Decoder(bytes.substr(covered), manifest.path()).fixed<std::uint64_t>() ==
         checksum_of(bytes.data(), covered);
}

std::optional<Manifest> newest_readable_manifest(aio::Engine& engine, const fs::path& home,
                                                 bool only_checkpoints) {
  std::vector<ManifestFile> files = list_manifests(home);
  for (; !files.empty(); files.pop_back()) {
    if (only_checkpoints && files.back().kind != ManifestKind::checkpoint) continue;
    try {
      return read_manifest_file(engine, {home / files.back().name(), O_RDONLY}, unowned_extent);
    } catch (const Error&) {
      continue;
    }
  }
  return std::nullopt;
}

DriveSet identify_drives(aio::Engine& engine, std::vector<fs::path> directories, Access access) {
  std::vector<Candidate> candidates;
  for (const fs::path& directory : directories) candidates.push_back(examine(engine, directory));
  if (is_unborn(candidates)) {
    if (access == Access::create || access == Access::scratch) {
      create(engine, directories, access == Access::create);
      // Reads the headers back, since no checkpoint would outlive the loss of one.
      return identify_drives(engine, std::move(directories), Access::write);
    }
    throw file_error(ErrorCode::missing_file, directories.front(), "holds no Swapline store");
  }
  const std::optional<Header> first = candidates.front().header;
  if (access == Access::read && candidates.size() == 1 && first->index == 0 &&
      first->drive_count > 1) {
    const std::vector<std::string> remembered = remembered_paths(engine, directories.front());
    for (std::size_t index = 1; index < remembered.size(); ++index) {
      candidates.push_back(examine(engine, remembered[index]));
    }
  }
  return arrange(engine, candidates);
}

}  // namespace swapline::store
