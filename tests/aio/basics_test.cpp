#include <atomic>
#include <map>

#include "aio/alignment.hpp"
#include "aio/async/completion.hpp"
#include "aio/free_ranges.hpp"
#include "aio/pool.hpp"
#include "tests/support/property.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

TEST(Units, ReadsWhatPeopleType) {
  const std::map<std::string, std::uint64_t> sizes = {
      {"256MiB", 256_MiB}, {"2GB", 2'000'000'000}, {" 1.5 gib\r\n", 1536_MiB}, {"4096", 4096},
      {"16KiB", 16_KiB},   {"1e6", 1'000'000},     {"1_000 B", 1000},          {"0", 0}};
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(parse_size(text), bytes) << text;
  const std::map<std::string, std::uint64_t> counts = {{"200M", 200'000'000},
                                                       {"1.3B", 1'300'000'000},
                                                       {"2e8", 200'000'000},
                                                       {"7 b", 7'000'000'000},
                                                       {"50k", 50'000}};
  for (const auto& [text, count] : counts) EXPECT_EQ(parse_count(text), count) << text;
}

TEST(Units, RefusesWhatIsAmbiguousOrImpossible) {
  for (const char* text :
       {"256M", "1,5GiB", "", "-1", "MiB", "1.5", "nan", "inf", "1e30GiB", "0x10"}) {
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {in_quotes(text), "GiB"}, [&] {
      parse_size(text);
    })) << text;
  }
  for (const char* text : {"1,000", "1.5", "200MB", "-3"}) {
    EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {text}, [&] { parse_count(text); }))
        << text;
  }
}

TEST(Units, Formats) {
  EXPECT_EQ(format_size(256_MiB), "256 MiB");
  EXPECT_EQ(format_size(1536), "1.5 KiB");
  EXPECT_EQ(format_count(1'300'000'000), "1.3B");
}

TEST(Errors, KeepControlCharactersOffTheTerminal) {
  const Error error = Error(ErrorCode::io, "failed").concerning("\x1b[2Jé\n");
  EXPECT_STREQ(error.what(), R"("\x1b[2Jé\n": failed)");
  EXPECT_EQ(error.id(), "\x1b[2Jé\n");
}

RC_GTEST_PROP(FreeRanges, HandsOutOnlyBlocksWithNoLiveByteAndLosesNone, ()) {
  constexpr std::uint64_t size = 64 * block_bytes;
  aio::FreeRanges free;
  free.give(0, size);
  std::map<std::uint64_t, std::uint64_t> live;
  for (int turn = 0; turn < 200; ++turn) {
    const auto wanted = pick<std::uint64_t>(1, 5) * block_bytes;
    if (const auto offset = free.take(wanted)) {
      for (const auto& [start, bytes] : live)
        RC_ASSERT(start + bytes <= *offset || start >= *offset + wanted);
      const auto cut = pick<std::uint64_t>(1, wanted - 1);
      live[*offset] = cut;
      live[*offset + cut] = wanted - cut;
    } else {
      RC_ASSERT(free.largest() < wanted);
      const auto doomed = std::next(live.begin(), pick<long>(0, std::ssize(live) - 1));
      free.give(doomed->first, doomed->second);
      live.erase(doomed);
    }
  }
  for (const auto& [start, bytes] : live) free.give(start, bytes);
  RC_ASSERT(free.largest() == size && free.total() == size);
}

aio::Task use_staging(aio::Pool& pool, aio::Workers& workers, std::size_t size,
                      std::atomic<int>& served) {
  const aio::Lease lease = co_await pool.stage(size);
  co_await workers.enter();
  EXPECT_GE(lease.size(), size);
  ++served;
}

TEST(Pool, MakesCallersWaitEvenWhenAllThatCanBeHeldIsHeld) {
  aio::Workers workers("test", 2);
  aio::Pool pool(4_MiB, 2_MiB, workers);
  const aio::Lease everything = pool.hold(2_MiB);
  ASSERT_TRUE(everything);
  EXPECT_FALSE(pool.hold(1));
  std::atomic<int> served = 0;
  aio::run_blocking(workers.for_each(500, 50, [&](std::size_t index) {
    return use_staging(pool, workers, index % 7 == 0 ? 2_MiB : index * 1000, served);
  }));
  EXPECT_EQ(served, 500);
  EXPECT_EQ(pool.in_use(), 2_MiB);
}

TEST(Pool, WidensStagingOnlyOverMemoryThatIsFree) {
  aio::Workers workers("test", 2);
  aio::Pool pool(8_MiB, 2_MiB, workers);
  aio::Lease in_the_way = pool.hold(1_MiB);
  pool.widen_staging(4_MiB);
  EXPECT_EQ(pool.staging_size(), 2_MiB);
  EXPECT_EQ(pool.holding_free(), 5_MiB);
  in_the_way.release();
  for (const std::size_t size : {4_MiB, 3_MiB, 9_MiB}) pool.widen_staging(size);
  EXPECT_EQ(pool.staging_size(), 4_MiB);
  std::atomic<int> served = 0;
  aio::run_blocking(use_staging(pool, workers, 4_MiB, served));
  EXPECT_EQ(pool.holding_free(), 4_MiB);
  EXPECT_EQ(pool.in_use(), 0);
}

aio::Task fail_at_ten(std::size_t index, std::atomic<int>& started) {
  ++started;
  if (index == 10) throw Error(ErrorCode::io, "ten");
  co_return;
}

TEST(Workers, ASweepStopsAtItsFirstError) {
  aio::Workers workers("test", 1);
  std::atomic<int> started = 0;
  EXPECT_TRUE(fails_with(ErrorCode::io, {"ten"}, [&] {
    aio::run_blocking(
        workers.for_each(1000, 4, [&](std::size_t index) { return fail_at_ten(index, started); }));
  }));
  EXPECT_EQ(started, 11);
}

}  // namespace
}  // namespace swapline::testing
