#include <sys/resource.h>

#include <csignal>

#include "tests/support/gpu.hpp"

namespace swapline::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

std::string text_of(const fs::path& file) {
  const Bytes bytes = read_file(file);
  return {bytes.begin(), bytes.end()};
}

class Trace : public ::testing::Test {
 protected:
  Store open(const std::string& name, const std::string& trace) {
    return Store({.paths = {dir / name}, .memory = 4_MiB, .io = {.trace = traces / trace}});
  }

  TempDir dir;
  TempDir traces;
};

TEST_F(Trace, ObjectsShareAFileAndNothingIsOverwritten) {
  write_file(traces / "run.json", {'x'});
  {
    Store first = open("first", "run.json");
    open("second", "run.json").commit();
    put(first, "t", Bytes(10));
    EXPECT_EQ(capability(first.report(), "trace").detail, traces / "run.1.json");
  }
  Store({.paths = {dir / "untraced"}}).commit();
  open("third", "run.json").commit();
  EXPECT_THAT(names_in(traces.path()), ElementsAre("run.1.json", "run.json"));
  EXPECT_EQ(text_of(traces / "run.json"), "x");
  const std::string text = text_of(traces / "run.1.json");
  for (const char* name : {"first/", "second/", "third/"}) EXPECT_THAT(text, HasSubstr(name));
  EXPECT_THAT(text, Not(HasSubstr("untraced")));
}

TEST_F(Trace, OneThatCannotBeWrittenIsReportedAndStopsNothing) {
  write_file(traces / "file", {});
  EXPECT_TRUE(fails_with(ErrorCode::io, {"create the trace"}, [&] { open("a", "file/run.json"); }));
  in_child([&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{64_KiB, 64_KiB};
    ::setrlimit(RLIMIT_FSIZE, &limit);
    FileIo io(4_MiB, {.trace = traces / "run.json"});
    for (int round = 0; round < 20'000 && capability(io.report(), "trace").in_use; ++round)
      io.write(dir / "plain", 0, "x", 1).wait();
    EXPECT_THAT(capability(io.report(), "trace").detail, HasSubstr("cannot write"));
  });
}

using GpuTrace = EachGpu;
INSTANTIATE_TEST_SUITE_P(Gpus, GpuTrace, all_gpus(), name_of_param);

TEST_P(GpuTrace, ShowsCopiesInBothDirections) {
  IoOptions options = io();
  options.trace = dir / "trace.json";
  {
    Store store({.paths = {dir / "store"}, .memory = 16_MiB, .io = options});
    const Array array = upload(random_bytes(1_MiB, 1));
    store.put("t", array.view).wait();
    store.get("t", array.view).wait();
  }
  for (const char* name : {"copy from GPU", "copy to GPU"})
    EXPECT_THAT(text_of(options.trace), HasSubstr(name));
}

}  // namespace
}  // namespace swapline::testing
