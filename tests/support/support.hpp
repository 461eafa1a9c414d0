#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "swapline/swapline.hpp"

namespace swapline::testing {

namespace fs = std::filesystem;

using Bytes = std::vector<std::uint8_t>;

/// A new directory on a real file system: below the working directory, unless told otherwise.
class TempDir {
 public:
  explicit TempDir(const fs::path& parent = fs::current_path());
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

Bytes random_bytes(std::size_t size, std::uint64_t seed);
std::vector<float> random_floats(std::size_t count, std::uint64_t seed, float reach = 1);

inline TensorView view_of(Bytes& bytes) { return {bytes.data(), DType::u8, {bytes.size()}}; }
using swapline::view_of;

void put(Tensors& store, const SwapId& id, Bytes bytes);
Bytes get(Tensors& store, const SwapId& id);

Bytes read_file(const fs::path& path);
void write_file(const fs::path& path, const Bytes& bytes);
void flip_byte(const fs::path& path, std::uint64_t offset);
std::vector<std::string> names_in(const fs::path& directory);
fs::path newest_manifest(const fs::path& directory);

/// Whether `action` throws an `Error` of this code whose message has all of `words`.
::testing::AssertionResult fails_with(ErrorCode code, std::initializer_list<std::string> words,
                                      const std::function<void()>& action);

/// Compares without printing megabytes.
::testing::AssertionResult same_bytes(std::span<const std::byte> actual,
                                      std::span<const std::byte> expected);
template <class T>
::testing::AssertionResult same(const std::vector<T>& actual, const std::vector<T>& expected) {
  return same_bytes(std::as_bytes(std::span(actual)), std::as_bytes(std::span(expected)));
}

/// Runs `body` in a forked child, for tests that change what a process is allowed. Its failures and
/// skips become the current test's.
void in_child(const std::function<void()>& body);

/// Mounts a file system that only this process sees. False if that is not allowed.
bool mount_privately(const fs::path& where, const char* type, const char* options);

/// The backends that this kernel allows.
bool has_backend(const std::string& name);

bool is_on_tmpfs(const fs::path& path);
/// Null unless /dev/shm has room for a test's files.
std::optional<fs::path> roomy_tmpfs();

/// Its parameter is a backend's name, or "tmpfs", where requests take a route of their own.
class EachBackend : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  static bool on_tmpfs() { return GetParam() == "tmpfs"; }
  static IoOptions io() { return {.backend = on_tmpfs() ? "threads" : GetParam()}; }

  TempDir dir{on_tmpfs() ? roomy_tmpfs().value_or(".") : fs::current_path()};
};

inline auto all_backends() { return ::testing::Values("io_uring", "libaio", "threads"); }
inline auto all_routes() { return ::testing::Values("io_uring", "libaio", "threads", "tmpfs"); }
inline std::string name_of_param(const ::testing::TestParamInfo<std::string>& info) {
  return info.param;
}

const Capability& capability(const IoReport& report, std::string_view name);

}  // namespace swapline::testing
