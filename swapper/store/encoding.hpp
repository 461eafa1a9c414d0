#pragma once

#include <bit>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <type_traits>

#include "swapline/tensor.hpp"

// The primitives of the file format; see docs/format.md.
namespace swapline::store {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::uint32_t format_version = 2;

class Encoder {
 public:
  void number(std::uint64_t value);
  void text(std::string_view value);
  void shape(const Shape& value);

  template <class T>
  void fixed(const T& value) {
    static_assert(std::is_trivially_copyable_v<T>);
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  std::string bytes;
};

/// Reads untrusted bytes. Whatever is malformed is a `corrupt` error that names the file.
class Decoder {
 public:
  Decoder(std::string_view bytes, std::filesystem::path file)
      : rest_(bytes), file_(std::move(file)) {}

  std::uint64_t number();
  std::uint64_t number_below(std::uint64_t limit);
  /// A number of items that take at least `least_item_bytes` each, and so must fit in what is left.
  std::size_t count(std::size_t least_item_bytes);
  std::string_view text() { return take(number()); }
  std::string id();
  DType dtype() { return static_cast<DType>(number_below(dtype_count)); }
  Shape shape();
  std::string_view take(std::uint64_t size);

  template <class T>
  T fixed() {
    T value{};
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  void require(bool condition, std::string_view problem) const;
  void finish() const { require(rest_.empty(), "bytes are left over"); }

 private:
  std::string_view rest_;
  std::filesystem::path file_;
};

/// Frames `body` with an 8-byte magic, the format version, its length and a checksum.
std::string seal(std::string_view magic, std::string_view body,
                 std::uint32_t version = format_version);

/// Checks a frame, which zeros may follow, and returns its body.
std::string_view unseal(std::string_view magic, std::string_view bytes,
                        const std::filesystem::path& file);
/// The format version of a frame that `unseal` has accepted.
std::uint32_t version_of(std::string_view bytes);

}  // namespace swapline::store
