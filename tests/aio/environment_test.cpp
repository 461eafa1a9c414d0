// The places where users run it: containers, ordinary accounts, odd file systems, forking programs.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <set>

#include "tests/support/faults.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Environment = EachBackend;
INSTANTIATE_TEST_SUITE_P(Backends, Environment, all_backends(), name_of_param);

/// What a container's seccomp profile does.
bool deny(unsigned system_call, unsigned error) {
  std::array<sock_filter, 4> program = {
      {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
       BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, system_call, 0, 1),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
       BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{program.size(), program.data()};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

IoReport round_trip(const fs::path& directory, const IoOptions& io) {
  const Bytes data = random_bytes(9_MiB + 5, 1);
  Store store({.paths = {directory}, .memory = 16_MiB, .io = io});
  put(store, "t", data);
  store.commit();
  EXPECT_TRUE(same(get(store, "t"), data));
  return store.report();
}

std::set<std::string> threads_that_move_data(const fs::path& directory, const IoOptions& io) {
  Faults faults;
  std::set<std::string> threads;
  faults.on_request([&](aio::Request& request) {
    std::array<char, 16> name{};
    ::pthread_getname_np(::pthread_self(), name.data(), name.size());
    if (request.size >= 1_MiB) threads.insert(name.data());
    return std::nullopt;
  });
  round_trip(directory, faults.options(io));
  return threads;
}

std::uint64_t resident_bytes() {
  std::uint64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * ::sysconf(_SC_PAGESIZE);
}

TEST(Container, FallsBackFromDeniedBackendsAndSaysWhy) {
  if (!has_backend("libaio")) GTEST_SKIP() << "this kernel does not allow libaio";
  for (const int error : {EPERM, ENOSYS}) {
    const TempDir dir;
    in_child([&] {
      if (!deny(SYS_io_uring_setup, error)) GTEST_SKIP() << "there is no seccomp";
      const IoReport report = round_trip(dir / "a", {});
      EXPECT_EQ(report.backend, "libaio");
      EXPECT_THAT(capability(report, "io_uring").detail,
                  HasSubstr(std::generic_category().message(error)));
      EXPECT_THAT(capability(report, "io_uring").remedy, HasSubstr("seccomp"));
      EXPECT_TRUE(fails_with(ErrorCode::unavailable, {"io_uring", "seccomp"},
                             [] { FileIo(4_MiB, {.backend = "io_uring"}); }));

      ASSERT_TRUE(deny(SYS_io_setup, error));
      EXPECT_EQ(round_trip(dir / "b", {}).backend, "threads");
    });
  }
}

TEST(Settings, ImpossibleOnesAreNamed) {
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"uring", "libaio"},
                         [] { FileIo(4_MiB, {.backend = "uring"}); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"queue_depth"},
                         [] { FileIo(4_MiB, {.queue_depth = 0}); }));
  EXPECT_TRUE(fails_with(ErrorCode::budget_too_small, {"1 MiB", "4 MiB"}, [] { FileIo{1_MiB}; }));
  EXPECT_TRUE(
      fails_with(ErrorCode::invalid_argument, {"this machine"}, [] { FileIo{1'000'000_GiB}; }));
}

TEST(Settings, GpuMemoryThatIsNotThereIsRefused) {
  const TempDir dir;
  Bytes bytes(8);
  EXPECT_THROW(FileIo().write(dir / "f", 0, bytes.data(), bytes.size(), Place::cuda(99)), Error);
  EXPECT_FALSE(fs::exists(dir / "f"));
}

TEST(Pinning, APoolTakesItsBudgetAndNoMore) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own memory hides the pool's";
#endif
  const std::uint64_t before = resident_bytes();
  const FileIo files(33_MiB);
  EXPECT_LT(resident_bytes() - before, 36_MiB);
}

TEST_P(Environment, WorksAsAnOrdinaryUserWhoMayLock64KiB) {
  const TempDir shared("/tmp");
  fs::permissions(shared.path(), fs::perms::all);
  in_child([&] {
    const rlimit limit{64_KiB, 64_KiB};
    ASSERT_EQ(::setrlimit(RLIMIT_MEMLOCK, &limit), 0);
    if (::geteuid() == 0) {
      ASSERT_EQ(::setuid(65534), 0);
    }
    const IoReport report = round_trip(shared / "store", io());
    if (GetParam() == "io_uring") {
      EXPECT_FALSE(capability(report, "registered buffers").in_use);
      EXPECT_THAT(capability(report, "registered buffers").remedy, HasSubstr("ulimit -l"));
    }
  });
}

TEST_P(Environment, WorksOnTmpfs) {
  if (!fs::exists("/dev/shm")) GTEST_SKIP() << "there is no /dev/shm";
  const IoReport report = round_trip(TempDir("/dev/shm").path(), io());
  EXPECT_EQ(report.backend, GetParam());
  EXPECT_FALSE(capability(report, "direct I/O").in_use);
  EXPECT_THAT(capability(report, "direct I/O").detail, HasSubstr("is on tmpfs"));
}

TEST(Tmpfs, IsCopiedByTheWorkersAndNeverByTheCaller) {
  if (!fs::exists("/dev/shm")) GTEST_SKIP() << "there is no /dev/shm";
  EXPECT_THAT(threads_that_move_data(TempDir("/dev/shm").path(), {}), ElementsAre("swapline-work"));
}

TEST(Tmpfs, ASmallTransferDoesNotWaitForALargeOne) {
  if (!roomy_tmpfs()) GTEST_SKIP() << "this needs 1 GiB in /dev/shm";
  const TempDir dir("/dev/shm");
  Faults faults;
  std::atomic<bool> both_started = false;
  std::vector<std::string> order;
  faults.on_request([&](aio::Request& request) {
    both_started.wait(false);
    order.push_back(request.file->path().filename());
    return std::nullopt;
  });
  FileIo files(8_MiB, faults.options({.threads = 1}));
  const Bytes data(64_MiB);
  const Transfer large = files.write(dir / "large", 0, data.data(), data.size());
  const Transfer small = files.write(dir / "small", 0, data.data(), 4_KiB);
  both_started = true;
  both_started.notify_all();
  files.wait_all();
  EXPECT_LT(std::ranges::find(order, "small") - order.begin(), 8);
}

TEST_P(Environment, WorksBufferedWhereDirectIoAndPreallocationAreRejected) {
  in_child([this] {
    if (!mount_privately(dir.path(), "ramfs", "")) GTEST_SKIP() << "mounting needs root";
    const IoReport report = round_trip(dir.path(), io());
    EXPECT_FALSE(capability(report, "direct I/O").in_use);
    EXPECT_THAT(capability(report, "direct I/O").detail, HasSubstr("no O_DIRECT"));
    // In the queue, libaio would finish each of these requests before it took the next.
    EXPECT_THAT(threads_that_move_data(dir.path(), io()), ElementsAre("swapline-pio"));
  });
}

TEST(Container, ABudgetThatItsLimitCannotHoldIsRefused) {
  in_child([] {
    const fs::path root = "/sys/fs/cgroup";
    if (!mount_privately(root, "tmpfs", "")) GTEST_SKIP() << "mounting needs root";
    const Bytes bytes = read_file("/proc/self/cgroup");
    const std::string groups(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    fs::create_directory(root / "memory");
    for (const auto& [mark, name] :
         {std::pair("0::/", "memory.max"), {":memory:/", "memory/memory.limit_in_bytes"}}) {
      if (!groups.contains(mark)) continue;
      std::ofstream(root / name) << 64_MiB << '\n';
      EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"100 MiB", "64 MiB", name},
                             [] { FileIo(100_MiB).wait_all(); }));
      EXPECT_NO_THROW(FileIo(32_MiB).wait_all());
      std::ofstream(root / name) << "max\n";
      EXPECT_NO_THROW(FileIo(100_MiB).wait_all());
    }
  });
}

TEST_P(Environment, WorkersForkedDuringIoHarmNothing) {
  const Bytes data = random_bytes(30_MiB, 1);
  std::optional<Store> store(StoreOptions{.paths = {dir.path()}, .memory = 16_MiB, .io = io()});
  for (int round = 0; round < 8; ++round) {
    Bytes back(data.size());
    Transfer writing = store->put("t", {data.data(), DType::u8, {data.size()}});
    Transfer reading = store->get("t", view_of(back));
    in_child([&] {
      EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"forked"}, [&] { store->contains("t"); }));
      EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"forked"}, [&] { reading.wait(); }));
      reading = {};
      store.reset();
    });
    reading.wait();
    ASSERT_TRUE(same(back, data));
  }
}

TEST_P(Environment, AnOrphanedWorkerDoesNotKeepTheLock) {
  std::array<int, 2> pipe{};
  ASSERT_EQ(::pipe(pipe.data()), 0);
  in_child([&] {
    Store store({.paths = {dir.path()}, .memory = 4_MiB, .io = io()});
    put(store, "t", {1, 2, 3});
    store.commit();
    if (::fork() == 0) {
      char byte = 0;
      ::close(pipe[1]);
      ::_exit(static_cast<int>(::read(pipe[0], &byte, 1)));
    }
    ::_exit(0);
  });
  Store store({.paths = {dir.path()}, .memory = 4_MiB, .io = io()});
  EXPECT_EQ(get(store, "t"), (Bytes{1, 2, 3}));
  for (const int end : pipe) ::close(end);
}

}  // namespace
}  // namespace swapline::testing
