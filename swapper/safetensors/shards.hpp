#pragma once

#include <deque>
#include <filesystem>
#include <string_view>
#include <unordered_map>

#include "aio/file.hpp"
#include "swapper/safetensors/header.hpp"

namespace swapline::safetensors {

inline constexpr std::string_view file_suffix = ".safetensors";
inline constexpr std::string_view single_name = "model.safetensors";
inline constexpr std::string_view index_name = "model.safetensors.index.json";

struct Shard {
  aio::File file;
  bool is_cached;  // It was in the page cache, so copying from there beats the drive.
  Header header;
};

struct Located {
  const Shard* shard;
  const Entry* entry;
};

/// The files of one checkpoint, open, and checked against each other. It never changes.
class Shards {
 public:
  explicit Shards(const std::filesystem::path& file_or_folder);
  Shards(const Shards&) = delete;
  Shards& operator=(const Shards&) = delete;

  // Aliases work in these two.
  bool contains(std::string_view name) const { return tensors_.contains(name); }
  Located find(std::string_view name) const;

  const std::deque<Shard>& all() const { return shards_; }
  const TextMap& aliases() const { return aliases_; }
  const TextMap& metadata() const { return metadata_; }
  std::uint64_t data_bytes() const { return data_bytes_; }

 private:
  const Shard& add(const std::filesystem::path& file);
  void add_indexed(const std::filesystem::path& index_file);
  void separate_aliases();

  std::filesystem::path path_;
  std::deque<Shard> shards_;
  std::unordered_map<std::string_view, Located> tensors_;
  TextMap aliases_;
  TextMap metadata_;
  std::uint64_t data_bytes_ = 0;
};

/// Reads on this thread. For a direct file, all but `size` is aligned, and `to` has whole blocks.
void read_now(const aio::File& file, std::uint64_t offset, std::byte* to, std::size_t size);

/// Whether the name is like "model-00001-of-00003.safetensors", with any stem.
bool is_shard_name(const std::string& name);

}  // namespace swapline::safetensors
