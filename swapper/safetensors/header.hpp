#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "swapline/tensor.hpp"

// The bytes of a safetensors header and of an index, with no I/O. Parsing takes time and memory in
// proportion to its input, and throws only `corrupt`, in words that can follow a file's name.
namespace swapline::safetensors {

inline constexpr std::uint64_t length_bytes = 8;
inline constexpr std::uint64_t largest_json = 100'000'000;
inline constexpr std::size_t deepest_json = 32;
inline constexpr std::size_t most_names = 1U << 20U;  // Of tensors, and of metadata.
inline constexpr std::string_view metadata_key = "__metadata__";

using TextMap = std::map<std::string, std::string>;

struct Entry {
  std::string name;
  DType dtype = DType::f32;
  Shape shape{};
  std::uint64_t begin = 0;  // From the end of the header.
  std::uint64_t end = 0;
};

struct Header {
  std::uint64_t size = 0;      // With its length: where the data begins.
  std::vector<Entry> entries;  // In the order of their data, which they cover exactly.
  TextMap metadata;
};

struct Index {
  TextMap shard_of;  // By tensor. The paths are relative, and stay within the folder.
  TextMap metadata;  // Only the values that are text.
};

/// `Header::size`, from the start of a file: its first 64 bytes, or all that it has.
std::uint64_t header_size(std::string_view start, std::uint64_t file_size);

/// `start` is the start of a file of `file_size` bytes, at least to the end of the header.
Header parse_header(std::string_view start, std::uint64_t file_size);
Index parse_index(std::string_view text);

/// Padded so that the data begins on a block. These throw `invalid_argument` for what no reader
/// would accept.
std::string encode_header(std::span<const Entry> entries, const TextMap& metadata);
std::string encode_index(const TextMap& shard_of, std::uint64_t total_size);

/// Whether a line of metadata says that `key` is another name for `value`, if that is a tensor.
inline bool may_be_alias(std::string_view key) { return key != "format"; }

}  // namespace swapline::safetensors
