#include <malloc.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <random>

#include "tests/optimizer/fixture.hpp"

namespace swapline::testing {
namespace {

/// The most that has been seen of each.
struct Footprint {
  std::uint64_t heap = 0;
  std::uint64_t resident = 0;
  std::uint64_t descriptors = 0;
  std::uint64_t threads = 0;
  std::uint64_t files = 0;
  std::uint64_t disk = 0;

  void sample(const fs::path& directory) {
    const auto raise = [](std::uint64_t& most, std::uint64_t now) { most = std::max(most, now); };
    const struct mallinfo2 allocator = ::mallinfo2();
    raise(heap, allocator.uordblks + allocator.hblkhd);
    std::uint64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    raise(resident, pages * ::getpagesize());
    raise(descriptors, names_in("/proc/self/fd").size());
    raise(threads, names_in("/proc/self/task").size());
    raise(files, names_in(directory).size());
    std::uint64_t bytes = 0;
    for (const auto& entry : fs::directory_iterator(directory)) bytes += entry.file_size();
    raise(disk, bytes);
  }

  void print(int step) const {
    std::cout << "to step " << step << ": heap " << heap << ", resident " << resident << ", disk "
              << disk << ", descriptors " << descriptors << ", threads " << threads << ", files "
              << files << '\n';
  }
};

class Endurance : public SwapperTest {
 protected:
  static constexpr std::size_t large = 200'000;

  /// Mixes the kinds of gradient, checkpoint and tensor, with a period of 20 steps.
  void run(int first, int last, Footprint& footprint) {
    for (int step = first; step < last; ++step) {
      give_gradient("large");
      if (step % 4 != 0) give_gradient("fp32", DType::f32);
      swapper->accumulate_gradient("stored", {weights["large"].data(), DType::bf16, {30'000}});
      swapper->rule<AdamW>().lr = 1e-3 / (1 + step);
      ASSERT_TRUE(swapper->step({.max_grad_norm = 1}).applied);
      put(swapper->tensors(), "note", Bytes(1 + step % 20 * 3000));
      const Transfer saving = swapper->checkpoint(
          {.name = step % 10 == 0 ? std::to_string(step) : "", .extra = std::to_string(step)});
      if (step % 5 != 0) continue;
      saving.wait();
      footprint.sample(dir.path());
    }
    footprint.print(last);
  }
};

TEST_F(Endurance, StepsWithCheckpointsLeaveMemoryDescriptorsAndDiskFlat) {
  const char* const wanted = std::getenv("SWAPLINE_ENDURANCE_STEPS");
  const int steps = wanted != nullptr ? std::stoi(wanted) : 1000;
  options.keep = {.unnamed = 2, .named = 2};
  swapper.emplace(options, AdamW{});  // Without `faults`, whose record of calls grows.
  add("large", large);
  add("fp32", 20'000, DType::f32);
  swapper->declare("stored", DType::bf16, {30'000});

  Footprint early;
  Footprint late;
  run(0, steps / 4, early);
  run(steps / 4, steps, late);
  EXPECT_LE(late.heap, early.heap + 32_KiB);
  EXPECT_LE(late.resident, early.resident + 1_MiB);
  EXPECT_LE(late.disk, early.disk + early.disk / 7);  // One more growth by an eighth.
  EXPECT_EQ(late.descriptors, early.descriptors);
  EXPECT_LE(late.threads, early.threads + 16);  // The kernel's io_uring workers come and go.
  EXPECT_EQ(late.files, early.files);
}

// A copy is the state, a full log and the weights: 12 + 4 + 2 bytes here.
TEST_F(Endurance, FilesStayWithinTheSpaceBoundWhateverIsTrainedAndKept) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    const TempDir fresh;
    std::mt19937 random(seed);
    options.paths = {fresh.path()};
    options.keep = {.unnamed = 1 + seed % 3};
    open();
    weights.clear();
    std::uint64_t copy = 0;
    for (int index = 0; index < 8; ++index)
      copy += 9 * add(std::to_string(index), 2000 + random() % (1U << (10 + index))).size();
    const unsigned interval = 1 + random() % 5;
    for (unsigned step = 0; step < 40; ++step) {
      for (auto& [name, values] : weights) {
        if (random() % 4 != 0) give_gradient(name);
        if (random() % 8 == 0) values[0] ^= 1U;
      }
      swapper->step();
      if (step % interval == 0) swapper->checkpoint().detach();
    }
    const std::uint64_t copies = 2 + options.keep.unnamed + 1;
    EXPECT_LE(swapper->stats().disk_reserved, copies * copy * 9 / 8) << seed;
    swapper.reset();
  }
}

}  // namespace
}  // namespace swapline::testing
