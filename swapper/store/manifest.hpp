#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "swapline/checkpoint.hpp"
#include "swapline/tensor.hpp"
#include "swapper/store/encoding.hpp"
#include "swapper/store/extent.hpp"

namespace swapline::store {

using StoreId = std::array<std::uint32_t, 4>;

inline constexpr std::size_t most_drives = 64;
inline constexpr std::uint64_t largest_manifest = 4_GiB;
inline constexpr std::uint64_t largest_extent = 1_GiB;

/// A tensor's bytes are cut into pieces of this size, each of which is one extent.
inline constexpr std::uint64_t piece_bytes = 1_MiB;

struct TensorRecord {
  std::string id;
  DType dtype = DType::f32;
  Shape shape{};
  std::vector<ExtentRef> extents{};

  std::uint64_t bytes() const { return bytes_of(dtype, count_of(shape)); }
};

/// State of a layer above the store, which keeps its extents without understanding its bytes.
struct Section {
  std::string bytes;
  std::vector<ExtentRef> extents;
};

/// Everything that a store holds at one moment.
struct Manifest {
  StoreId store_id{};
  CheckpointInfo info{};
  std::uint64_t lifetime_bytes_written = 0;
  std::vector<std::string> drive_paths{};  // Where the drives were then. Only a hint.
  std::string extra{};
  std::vector<std::shared_ptr<const TensorRecord>> tensors{};
  std::map<std::string, Section> sections{};
  std::filesystem::path file{};            // Where it was read from.
  std::uint32_t version = format_version;  // That of its sections, so it goes wherever they go.

  /// In the order in which they are encoded.
  std::vector<ExtentRef> all_extents() const;
};

/// Turns each location that a manifest names into an extent.
using AdoptExtent = std::function<ExtentRef(const Location&)>;

std::string encode_manifest(const Manifest& manifest);
Manifest decode_manifest(std::string_view bytes, const std::filesystem::path& file,
                         const AdoptExtent& adopt);

}  // namespace swapline::store
