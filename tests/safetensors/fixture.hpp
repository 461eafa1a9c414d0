#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <map>
#include <numeric>

#include "swapline/safetensors.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {

using Contents = std::map<std::string, Bytes>;

inline void write_text(const fs::path& path, std::string_view text) {
  write_file(path, Bytes(text.begin(), text.end()));
}

/// A file with this header, however wrong.
inline void write_raw(const fs::path& path, std::string_view json, const Bytes& data) {
  Bytes bytes;
  for (unsigned shift = 0; shift < 64; shift += 8) bytes.push_back(json.size() >> shift);
  bytes.insert(bytes.end(), json.begin(), json.end());
  bytes.insert(bytes.end(), data.begin(), data.end());
  write_file(path, bytes);
}

/// Makes the next reader go to the drive.
inline void evict(const fs::path& file) {
  const int descriptor = ::open(file.c_str(), O_RDONLY);
  ::fdatasync(descriptor);
  ::posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  ::close(descriptor);
}

/// Saves random bytes, and returns them.
inline Contents save_random(const fs::path& out, const std::vector<TensorSpec>& specs,
                            const SaveOptions& options = {.memory = 4_MiB},
                            std::uint64_t seed = 0) {
  SafetensorsWriter writer(out, specs, options);
  Contents contents;
  for (const auto& [name, dtype, shape, aliases] : specs) {
    const Bytes& bytes = contents[name] = random_bytes(bytes_of(dtype, count_of(shape)), ++seed);
    writer.write(name, {bytes.data(), dtype, shape});
  }
  writer.finish();
  return contents;
}

inline Bytes read_bytes(SafetensorsReader& reader, const std::string& name,
                        const Share& share = {}) {
  const auto [dtype, shape] = reader.info(name, share);
  Bytes bytes(bytes_of(dtype, count_of(shape)));
  reader.read(name, {bytes.data(), dtype, shape}, share).wait();
  return bytes;
}

inline Contents read_all(const fs::path& path) {
  SafetensorsReader reader(path);
  Contents contents;
  for (const std::string& name : reader.names()) contents[name] = read_bytes(reader, name);
  return contents;
}

/// Saves "w", whose elements are their own flat indices.
inline std::vector<float> save_counting(const fs::path& file, const Shape& shape) {
  std::vector<float> values(count_of(shape));
  std::iota(values.begin(), values.end(), 0.0F);
  SafetensorsWriter writer(file, {{"w", DType::f32, shape}}, {.memory = 4_MiB});
  writer.write("w", view_of(values));
  writer.finish();
  return values;
}

inline std::vector<float> read_floats(SafetensorsReader& reader, const Share& share = {}) {
  std::vector<float> values(count_of(reader.info("w", share).shape));
  reader.read("w", view_of(values), share).wait();
  return values;
}

}  // namespace swapline::testing
