#include "tests/support/support.hpp"

#include <linux/magic.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <random>

namespace swapline::testing {

TempDir::TempDir(const fs::path& parent) {
  std::string name = parent / "swapline-test-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), name);
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  for (std::size_t at = 0; at < size; at += 8) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min<std::size_t>(8, size - at));
  }
  return bytes;
}

std::vector<float> random_floats(std::size_t count, std::uint64_t seed, float reach) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = reach * (static_cast<float>(random() >> 8U) * 0x1p-23F - 1);
  return values;
}

void put(Tensors& store, const SwapId& id, Bytes bytes) { store.put(id, view_of(bytes)).wait(); }

Bytes get(Tensors& store, const SwapId& id) {
  const TensorInfo info = store.info(id);
  Bytes bytes(bytes_of(info.dtype, count_of(info.shape)));
  store.get(id, {bytes.data(), info.dtype, info.shape}).wait();
  return bytes;
}

Bytes read_file(const fs::path& path) {
  Bytes bytes(fs::file_size(path));
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  return bytes;
}

void write_file(const fs::path& path, const Bytes& bytes) {
  std::ofstream(path, std::ios::binary)
      .write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
}

void flip_byte(const fs::path& path, std::uint64_t offset) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
  ASSERT_TRUE(
      file.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ 0x10)).flush());
}

std::vector<std::string> names_in(const fs::path& directory) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(directory))
    names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

fs::path newest_manifest(const fs::path& directory) {
  std::vector<std::string> names = names_in(directory);
  std::erase_if(names, [](const std::string& name) { return !name.starts_with("checkpoint-"); });
  return directory / names.at(names.size() - 1);
}

::testing::AssertionResult fails_with(ErrorCode code, std::initializer_list<std::string> words,
                                      const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const auto appears = [&](const std::string& word) { return message.contains(word); };
    if (error.code() == code && std::ranges::all_of(words, appears))
      return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "it threw " << name_of(error.code()) << ": " << message;
  }
  return ::testing::AssertionFailure() << "it did not throw";
}

::testing::AssertionResult same_bytes(std::span<const std::byte> actual,
                                      std::span<const std::byte> expected) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure()
           << actual.size() << " bytes instead of " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "they first differ at byte "
         << std::ranges::mismatch(actual, expected).in1 - actual.begin();
}

void in_child(const std::function<void()>& body) {
  constexpr int skipped = 77;
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) {
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    std::fflush(nullptr);
    ::_exit(::testing::Test::HasFailure() ? 1 : ::testing::Test::IsSkipped() ? skipped : 0);
  }
  int status = 0;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  if (WIFEXITED(status) && WEXITSTATUS(status) == skipped)
    GTEST_SKIP() << "see the child's reason above";
  ASSERT_EQ(status, 0) << "the child failed";
}

bool mount_privately(const fs::path& where, const char* type, const char* options) {
  return ::unshare(CLONE_NEWNS) == 0 &&
         ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         ::mount("swapline-test", where.c_str(), type, 0, options) == 0;
}

bool has_backend(const std::string& name) {
  return !fails_with(ErrorCode::unavailable, {},
                     [&] { FileIo(minimum_memory, {.backend = name}); });
}

bool is_on_tmpfs(const fs::path& path) {
  struct statfs facts{};
  return ::statfs(path.c_str(), &facts) == 0 && facts.f_type == TMPFS_MAGIC;
}

std::optional<fs::path> roomy_tmpfs() {
  std::error_code absent;
  const bool is_roomy = fs::space("/dev/shm", absent).available >= 1_GiB && !absent;
  return is_roomy ? std::optional<fs::path>("/dev/shm") : std::nullopt;
}

void EachBackend::SetUp() {
  if (on_tmpfs() && !roomy_tmpfs()) GTEST_SKIP() << "this needs 1 GiB in /dev/shm";
  if (!has_backend(io().backend)) GTEST_SKIP() << "this kernel does not allow " << GetParam();
}

const Capability& capability(const IoReport& report, std::string_view name) {
  return report.capabilities.at(std::ranges::find(report.capabilities, name, &Capability::name) -
                                report.capabilities.begin());
}

}  // namespace swapline::testing
