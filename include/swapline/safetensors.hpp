#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "swapline/store.hpp"

namespace swapline {

/// How a tensor is divided among ranks. Of `n` things, each rank in turn takes `n / world_size`,
/// rounded up, so the last ranks may get fewer, or none.
struct Split {
  enum class Kind : std::uint8_t { whole, flat, along };

  Kind kind = Kind::whole;
  unsigned dimension = 0;
  /// If given, the dimension is made of parts with this many heads each, all heads of one size. A
  /// rank gets whole heads of every part. Ranks share the heads of a part that has too few.
  std::vector<std::uint64_t> heads{};

  static Split flat() { return {Kind::flat}; }
  static Split rows(std::vector<std::uint64_t> heads = {}) {
    return {Kind::along, 0, std::move(heads)};
  }
  static Split columns(std::vector<std::uint64_t> heads = {}) {
    return {Kind::along, 1, std::move(heads)};
  }
};

/// What one rank gets of a tensor. By default, all of it.
struct Share {
  Split split{};
  unsigned rank = 0;
  unsigned world_size = 1;
};

struct ReadItem {
  std::string name;
  TensorView out;
  Share share{};
};

struct LoadItem {
  std::string name;
  Share share{};
  std::optional<DType> dtype{};  // By default, the file's.
};

/// A tensor in host memory that lives as long as `memory` does.
struct HostTensor {
  TensorView view;
  std::shared_ptr<void> memory;
};

struct SafetensorsOptions {
  std::uint64_t memory = 64_MiB;
  IoOptions io{};
};

/// Reads a safetensors file, an index with its shards, or a folder that holds either. Thread-safe.
///
/// A tied weight answers to each of its names. Floating-point types convert to one another. Every
/// item of a call is checked before any memory is written.
class SafetensorsReader {
 public:
  /// Called often during a load, on the caller's thread. What it throws cancels the load.
  using Poll = std::function<void()>;

  /// Checks every shard, and keeps them open.
  explicit SafetensorsReader(const std::filesystem::path& file_or_folder,
                             const SafetensorsOptions& options = {});

  bool contains(const std::string& name) const;
  TensorInfo info(const std::string& name, const Share& share = {}) const;
  std::vector<std::string> names() const;              // Sorted, and without aliases.
  std::map<std::string, std::string> aliases() const;  // Each with the name that it stands for.
  std::map<std::string, std::string> metadata() const;

  /// `out` has the share's shape, or one dimension of the same count. It may be on a GPU.
  Transfer read(const std::string& name, const TensorView& out, const Share& share = {});
  Transfer read(std::span<const ReadItem> batch);

  /// As many elements as `out` has, from the flat index `first`.
  Transfer read_range(const std::string& name, std::uint64_t first, const TensorView& out);

  /// Reads into new host memory, which fills faster than memory from `malloc`.
  std::vector<HostTensor> load(std::span<const LoadItem> batch, const Poll& poll = {});

  /// Streams into a store, with the names as IDs. If it fails, the store gets none of them.
  void load(std::span<const LoadItem> batch, Tensors& store, const Poll& poll = {});

  std::uint64_t bytes_read() const;  // So far, without the headers.
  IoReport report() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

struct TensorSpec {
  std::string name;
  DType dtype;
  Shape shape;
  std::vector<std::string> aliases{};  // Other names of a tied weight.
};

struct SaveOptions {
  std::uint64_t shard_size = 5'000'000'000;  // A larger tensor gets a shard of its own.
  std::map<std::string, std::string> metadata{};
  std::uint64_t memory = 64_MiB;
  IoOptions io{};
};

/// Writes a checkpoint, which replaces an earlier one only in `finish`. Destroying the writer
/// before then leaves nothing behind. Any threads may `write` at once.
class SafetensorsWriter {
 public:
  /// An `out` that ends in ".safetensors" is one file. Any other is a folder, which gets
  /// model.safetensors, or shards and their index. The space is reserved now.
  SafetensorsWriter(const std::filesystem::path& out, std::vector<TensorSpec> tensors,
                    const SaveOptions& options = {});

  /// Takes elements from the flat index `first`: in any order, but each only once. They may be on a
  /// GPU, and are converted to the tensor's type. Their memory is free again on return.
  void write(const std::string& name, const ConstTensorView& values, std::uint64_t first = 0);

  /// Refuses if anything is unwritten. Otherwise syncs, and puts the files in place.
  void finish();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace swapline
