#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <thread>

#include "tests/support/faults.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

using FileIoTest = EachBackend;
INSTANTIATE_TEST_SUITE_P(Backends, FileIoTest, all_routes(), name_of_param);

TEST_P(FileIoTest, AnyLengthOffsetAndAddressWorks) {
  FileIo files(8_MiB, io());
  EXPECT_EQ(files.report().backend, io().backend);
  int serial = 0;
  for (const std::size_t size : {0UL, 1UL, 511UL, 1000UL, 4096UL, 4097UL, 1_MiB + 1, 5_MiB + 123}) {
    for (const std::size_t offset : {0, 1, 4095, 8192}) {
      const fs::path path = dir / std::to_string(++serial);
      const Bytes data = random_bytes(size + 3, serial);
      files.write(path, offset, data.data() + 3, size).wait();
      Bytes expected(size > 0 ? offset : 0);
      expected.insert(expected.end(), data.begin() + 3, data.end());
      ASSERT_TRUE(same(read_file(path), expected)) << size << " at " << offset;

      Bytes back(data.size());
      std::copy_n(data.begin(), 3, back.begin());
      files.read(path, offset, back.data() + 3, size).wait();
      ASSERT_TRUE(same(back, data)) << size << " at " << offset;
    }
  }
}

TEST_P(FileIoTest, NeighboursThatShareBlocksCanBeWrittenAtOnce) {
  FileIo files(8_MiB, io());
  const Bytes data = random_bytes(3'000'000, 1);
  for (std::size_t at = 0; at < data.size(); at += 10'000)
    files.write(dir / "f", at, &data[at], 10'000).detach();
  files.wait_all();
  EXPECT_TRUE(same(read_file(dir / "f"), data));
}

TEST_P(FileIoTest, AShortOrMissingFileIsNamed) {
  FileIo files(8_MiB, io());
  write_file(dir / "short", Bytes(5000));
  Bytes out(5001);
  EXPECT_TRUE(fails_with(ErrorCode::corrupt, {"short", "truncated", "5001"},
                         [&] { files.read(dir / "short", 0, out.data(), 5001).wait(); }));
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"absent"},
                         [&] { files.read(dir / "absent", 0, out.data(), 1).wait(); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"offset"},
                         [&] { files.read(dir / "short", ~0ULL, out.data(), 1); }));
}

TEST_P(FileIoTest, ShortAndInterruptedTransfersAreFinished) {
  Faults faults;
  faults.on_request(
      [random = std::mt19937(1)](aio::Request& request) mutable -> std::optional<std::int64_t> {
        if (random() % 4 == 0) return random() % 2 == 0 ? -EINTR : -EAGAIN;
        request.size = std::min<std::size_t>(request.size, 512 * (1 + random() % 300));
        return std::nullopt;
      });
  FileIo files(8_MiB, faults.options(io()));
  const Bytes data = random_bytes(6_MiB + 17, 1);
  Bytes back(data.size());
  files.write(dir / "f", 5, data.data(), data.size()).wait();
  files.read(dir / "f", 5, back.data(), back.size()).wait();
  EXPECT_TRUE(same(back, data));
}

TEST_P(FileIoTest, EveryCompletionIsChecked) {
  Faults faults;
  FileIo files(8_MiB, faults.options(io()));
  const Bytes data(10_MiB);
  for (const auto& [result, code] :
       {std::pair(-EIO, ErrorCode::io), {-ENOSPC, ErrorCode::no_space}, {0, ErrorCode::no_space}}) {
    faults.on_request([given = result](aio::Request& request) {
      return request.offset == 7_MiB ? std::optional(given) : std::nullopt;
    });
    EXPECT_TRUE(fails_with(code, {"write", dir / "f"},
                           [&] { files.write(dir / "f", 0, data.data(), data.size()).wait(); }));
  }
}

TEST_P(FileIoTest, AFailureThatNobodyWaitedForIsThrownOnceByTheNextCall) {
  FileIo files(8_MiB, io());
  char byte = 0;
  files.read(dir / "absent", 0, &byte, 1);
  EXPECT_TRUE(fails_with(ErrorCode::missing_file, {"absent"}, [&] { files.wait_all(); }));
  EXPECT_NO_THROW(files.wait_all());
  EXPECT_TRUE(Transfer().done());
}

TEST_P(FileIoTest, TwoThousandPendingOperationsNeedFewDescriptors) {
  in_child([this] {
    const rlimit limit{256, 256};
    ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &limit), 0);
    FileIo files(8_MiB, io());
    const Bytes data = random_bytes(2000 * 5000UL, 1);
    Bytes back(data.size());
    for (std::size_t index = 0; index < 2000; ++index)
      files.write(dir / std::to_string(index), 0, &data[index * 5000], 5000).detach();
    files.wait_all();
    for (std::size_t index = 0; index < 2000; ++index)
      files.read(dir / std::to_string(index), 0, &back[index * 5000], 5000).detach();
    files.wait_all();
    EXPECT_TRUE(same(back, data));
  });
}

TEST_P(FileIoTest, ATransferOutlivesItsThreadAndItsEngine) {
  const Bytes data = random_bytes(40_MiB, 1);
  Transfer transfer;
  {
    FileIo files(8_MiB, io());
    std::thread([&] { transfer = files.write(dir / "f", 0, data.data(), data.size()); }).join();
  }
  transfer.wait();
  EXPECT_TRUE(same(read_file(dir / "f"), data));
}

TEST(LargeTransfers, FiveGibibytesWorkInFilesAndInStores) {
  constexpr std::size_t size = 5_GiB + 4097;
  const TempDir dir;
  if (fs::space(dir.path()).available < 2 * size ||
      ::sysconf(_SC_PHYS_PAGES) * block_bytes < 2 * size) {
    GTEST_SKIP() << "this needs 10 GiB of disk and of memory";
  }
  void* mapping = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ::madvise(mapping, size, MADV_HUGEPAGE);
  const std::span words(static_cast<std::uint64_t*>(mapping), size / 8);
  const auto mark = [&](std::uint64_t factor) {
    for (std::size_t at = 0; at < words.size(); at += 4099) words[at] = at * factor;
  };
  const auto wrong_marks = [&] {
    std::size_t wrong = 0;
    for (std::size_t at = 0; at < words.size(); at += 4099) wrong += words[at] != at * 3 ? 1 : 0;
    return wrong;
  };
  mark(3);
  FileIo files;
  files.write(dir / "f", 1, mapping, size).wait();
  mark(0);
  files.read(dir / "f", 1, mapping, size).wait();
  EXPECT_EQ(wrong_marks(), 0);
  fs::remove(dir / "f");

  Store({.paths = {dir / "store"}}).put("big", {mapping, DType::u8, {size}}).wait();
  mark(0);
  Store({.paths = {dir / "store"}}).get("big", {mapping, DType::u8, {size}}).wait();
  EXPECT_EQ(wrong_marks(), 0);
  ::munmap(mapping, size);
}

}  // namespace
}  // namespace swapline::testing
