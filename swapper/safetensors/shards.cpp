#include "swapper/safetensors/shards.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "aio/fail.hpp"
#include "swapper/store/directory.hpp"

namespace swapline::safetensors {
namespace {

namespace fs = std::filesystem;

/// Opens nothing else, since opening a pipe would block.
aio::File open_regular(const fs::path& path, int flags) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) throw system_error(errno, "open", path);
  if (!S_ISREG(status.st_mode)) throw file_error(ErrorCode::corrupt, path, "is not a regular file");
  return {path, flags};
}

/// False where the kernel does not say, as before Linux 6.5.
bool is_in_page_cache(const aio::File& file) {
  constexpr long cachestat = 451;
  const std::array<std::uint64_t, 2> whole_file{};
  std::array<std::uint64_t, 5> pages{};
  return ::syscall(cachestat, file.descriptor(), whole_file.data(), pages.data(), 0) == 0 &&
         pages[0] * ::getpagesize() >= file.size() / 10 * 9;
}

/// Runs a parser, and makes its error name the file.
template <class Parse>
auto parsing(const fs::path& file, Parse parse) {
  try {
    return parse();
  } catch (const Error& error) {
    if (!error.file().empty()) throw;
    throw file_error(error.code(), file, error.what());
  }
}

std::string read_start(const aio::File& file, std::uint64_t size) {
  struct alignas(block_bytes) Block {
    std::array<std::byte, block_bytes> bytes;
  };
  std::vector<Block> blocks(divide_up(size, block_bytes));
  read_now(file, 0, reinterpret_cast<std::byte*>(blocks.data()), size);
  return {reinterpret_cast<const char*>(blocks.data()), size};
}

Index read_index(const aio::File& file) {
  return parsing(file.path(), [&] {
    return parse_index(read_start(file, std::min(file.size(), largest_json + 1)));
  });
}

bool has_been_replaced(const aio::File& file) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(file.descriptor(), &opened) != 0 || ::stat(file.path().c_str(), &named) != 0 ||
         opened.st_ino != named.st_ino;
}

/// Between the folder's model.safetensors and its index, one of which is left from an earlier save.
fs::path choose_between(const fs::path& single, const fs::path& index) {
  bool has_any_shard = false;
  for (const auto& [tensor, file] : read_index(open_regular(index, O_RDONLY)).shard_of) {
    if (file == single_name) return index;
    has_any_shard = has_any_shard || store::file_exists(index.parent_path() / file);
  }
  if (!has_any_shard) return single;
  throw file_error(
      ErrorCode::invalid_argument, index.parent_path(),
      fmt::format("holds two checkpoints; give the path of {} or of {}", single_name, index_name));
}

/// The index or the one file that a folder stands for.
fs::path find_in_folder(const fs::path& folder) {
  std::vector<std::string> indexes;
  std::vector<std::string> files;
  for (const fs::directory_entry& entry : store::list_directory(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with('.')) continue;  // Such as the "._" files of macOS.
    if (name.ends_with(".safetensors.index.json")) indexes.push_back(name);
    if (name.ends_with(file_suffix)) files.push_back(name);
  }
  const bool has_index = std::ranges::contains(indexes, index_name);
  const bool has_single = std::ranges::contains(files, single_name);
  if (has_index && has_single) return choose_between(folder / single_name, folder / index_name);
  if (has_index || has_single) return folder / (has_index ? index_name : single_name);

  std::vector<std::string>& found = indexes.empty() ? files : indexes;
  std::ranges::sort(found);
  if (found.empty()) throw file_error(ErrorCode::missing_file, folder, "has no safetensors file");
  if (is_shard_name(found[0])) {
    throw file_error(ErrorCode::missing_file, folder,
                     fmt::format("has the shard {}, but no {}", in_quotes(found[0]), index_name));
  }
  if (found.size() == 1) return folder / found[0];
  throw file_error(ErrorCode::invalid_argument, folder,
                   fmt::format("holds several checkpoints, such as {} and {}; give the path of one",
                               in_quotes(found[0]), in_quotes(found[1])));
}

}  // namespace

bool is_shard_name(const std::string& name) {
  return ::fnmatch("*-[0-9]*[0-9]-of-[0-9]*[0-9].safetensors", name.c_str(), 0) == 0;
}

void read_now(const aio::File& file, std::uint64_t offset, std::byte* to, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const std::size_t wanted = file.is_direct() ? round_up(size - done) : size - done;
    const ssize_t got = TEMP_FAILURE_RETRY(
        ::pread(file.descriptor(), to + done, wanted, static_cast<off_t>(offset + done)));
    if (got < 0) throw system_error(errno, "read", file.path());
    if (got == 0) throw file_error(ErrorCode::corrupt, file.path(), "was truncated while in use");
    done += got;
  }
}

Shards::Shards(const fs::path& file_or_folder) : path_(file_or_folder) {
  std::error_code unreadable;  // Opening it will say why.
  const fs::path file = fs::is_directory(path_, unreadable) ? find_in_folder(path_) : path_;
  if (file.extension() == ".json") {
    add_indexed(file);
  } else {
    add(file);
  }
  separate_aliases();
}

Located Shards::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found != tensors_.end()) return found->second;
  throw file_error(ErrorCode::unknown_id, path_, "has no such tensor").concerning(name);
}

const Shard& Shards::add(const fs::path& file) {
  aio::File direct = open_regular(file, O_RDONLY | O_DIRECT);
  const bool is_cached = is_in_page_cache(direct);
  shards_.push_back({is_cached ? aio::File(file, O_RDONLY) : std::move(direct), is_cached, {}});
  Shard& shard = shards_.back();
  const std::uint64_t size = shard.file.size();
  shard.header = parsing(file, [&] {
    const std::string start = read_start(shard.file, std::min(size, block_bytes));
    const std::uint64_t needed = header_size(start, size);
    return parse_header(needed <= start.size() ? start : read_start(shard.file, needed), size);
  });
  for (const Entry& entry : shard.header.entries) tensors_[entry.name] = {&shard, &entry};
  metadata_.merge(shard.header.metadata);
  data_bytes_ += size - shard.header.size;
  return shard;
}

void Shards::add_indexed(const fs::path& index_file) {
  const aio::File opened = open_regular(index_file, O_RDONLY);
  Index index = read_index(opened);
  std::map<std::string_view, std::vector<std::string_view>> listed;
  for (const auto& [tensor, file] : index.shard_of) listed[file].push_back(tensor);
  for (const auto& [file, tensors] : listed) {
    const Shard& shard = add(index_file.parent_path() / file);
    const auto disagree = [&](std::string_view tensor, std::string_view problem) {
      return file_error(ErrorCode::corrupt, shard.file.path(),
                        fmt::format("{} {}", problem, in_quotes(index_file.native())))
          .concerning(tensor);
    };
    for (const std::string_view tensor : tensors) {
      if (!contains(tensor) || find(tensor).shard != &shard)
        throw disagree(tensor, "lacks this tensor, but should have it according to");
    }
    for (const Entry& entry : shard.header.entries) {
      if (!std::ranges::binary_search(tensors, std::string_view(entry.name)))
        throw disagree(entry.name, "has this tensor, but should not according to");
    }
  }
  // A save replaces the index before any shard, so without this the shards could be of two saves.
  if (has_been_replaced(opened))
    throw file_error(ErrorCode::locked, index_file, "was replaced by a save just now; try again");
  metadata_.merge(index.metadata);
}

/// safetensors' `save_model` stores a tied weight once, and its other names as metadata.
void Shards::separate_aliases() {
  for (auto next = metadata_.begin(); next != metadata_.end();) {
    const auto line = next++;
    if (may_be_alias(line->first) && !contains(line->first) && contains(line->second))
      aliases_.insert(metadata_.extract(line));
  }
  for (const auto& [alias, name] : aliases_) tensors_.emplace(alias, find(name));
}

}  // namespace swapline::safetensors
