#include "tests/support/faults.hpp"
#include "tests/support/gpu.hpp"

namespace swapline::testing {
namespace {

class Activations : public ::testing::Test {
 protected:
  SavedActivation save(std::size_t size, std::uint64_t seed) {
    Bytes bytes = random_bytes(size, seed);
    return offload.save(view_of(bytes));
  }

  ::testing::AssertionResult loads_as(const SavedActivation& saved, std::uint64_t seed) {
    Bytes bytes(count_of(saved.shape));
    offload.load(saved, view_of(bytes)).wait();
    return same(bytes, random_bytes(bytes.size(), seed));
  }

  TempDir dir;
  Faults faults;
  ActivationOffload offload{{.paths = {dir.path()}, .memory = 16_MiB, .io = faults.options()}};
};

TEST_F(Activations, StayOffTheDiskWhileThereIsRoom) {
  const Stats before = offload.stats();
  for (int iteration = 0; iteration < 3; ++iteration) {
    std::vector<SavedActivation> saved;
    for (const std::size_t size : {0UL, 1UL, 5_MiB, 4097UL, 8_MiB})
      saved.push_back(save(size, saved.size()));
    for (; !saved.empty(); saved.pop_back()) EXPECT_TRUE(loads_as(saved.back(), saved.size() - 1));
  }
  EXPECT_EQ(offload.stats().bytes_written, before.bytes_written);
  EXPECT_EQ(offload.stats().bytes_read, before.bytes_read);
}

TEST_F(Activations, TheOldestGoToDiskAndComeBackAheadOfNeed) {
  for (int iteration = 0; iteration < 3; ++iteration) {
    const Stats before = offload.stats();
    std::vector<SavedActivation> saved;
    while (saved.size() < 50) saved.push_back(save(1_MiB, saved.size()));
    for (; !saved.empty(); saved.pop_back()) EXPECT_TRUE(loads_as(saved.back(), saved.size() - 1));
    const Stats after = offload.stats();
    EXPECT_GE(after.bytes_written - before.bytes_written, 36_MiB);
    EXPECT_LE(after.bytes_written - before.bytes_written, 42_MiB);
    EXPECT_LE(after.bytes_read - before.bytes_read,
              after.bytes_written - before.bytes_written + 4_MiB);
    EXPECT_EQ(after.cache_hits - before.cache_hits, 50);
    EXPECT_LE(after.disk_reserved, 64_MiB);
  }
}

TEST_F(Activations, AnyOrderSizeAndRepetitionWorks) {
  std::vector<SavedActivation> saved;
  for (const std::size_t size : {30_MiB + 1, 7_MiB, 3UL, 9_MiB, 0UL, 13_MiB, 1_MiB})
    saved.push_back(save(size, saved.size()));
  for (const std::size_t index : {3, 0, 6, 6, 1, 5, 0, 2, 4})
    EXPECT_TRUE(loads_as(saved[index], index));
  saved[1] = save(6_MiB, 1);
  for (const std::size_t index : {6, 5, 3, 1, 0}) EXPECT_TRUE(loads_as(saved[index], index));
}

TEST_F(Activations, AFailedSpillLosesNothing) {
  const SavedActivation first = save(10_MiB, 0);
  faults.fail_data(Direction::write, ENOSPC);
  EXPECT_TRUE(fails_with(ErrorCode::no_space, {}, [&] { save(10_MiB, 1); }));
  EXPECT_TRUE(loads_as(first, 0));
}

TEST_F(Activations, WrongDestinationsAndHandlesAreRefused) {
  const SavedActivation saved = save(8, 0);
  Bytes out(9);
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"u8[8]", "u8[9]"},
                         [&] { offload.load(saved, view_of(out)); }));
  ActivationOffload other({.paths = {dir.path()}, .memory = 4_MiB});
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"not saved here"},
                         [&] { other.load(saved, view_of(out)); }));
}

using GpuActivations = EachGpu;
INSTANTIATE_TEST_SUITE_P(Gpus, GpuActivations, all_gpus(), name_of_param);

TEST_P(GpuActivations, KeepTheirShapeAndDeviceWhileTheStreamReusesTheirMemory) {
  ActivationOffload offload({.paths = {dir.path()}, .memory = 32_MiB, .io = io()});
  const Place place = Place::cuda(0, gpu->new_stream(0));
  const Array buffer = upload(Bytes(3_MiB));
  std::vector<Array> layers;
  std::vector<SavedActivation> saved;
  while (layers.size() < 16) layers.push_back(upload(random_bytes(3_MiB, layers.size())));
  for (const Array& layer : layers) {
    gpu->copy(place, buffer.view.data, layer.view.data, 3_MiB);
    saved.push_back(offload.save({buffer.view.data, DType::bf16, {1536, 1024}, place}));
  }
  EXPECT_GT(offload.stats().bytes_written, 20_MiB);
  for (; !saved.empty(); saved.pop_back()) {
    EXPECT_EQ(saved.back().place, place);
    EXPECT_EQ(saved.back().shape, (Shape{1536, 1024}));
    offload.load(saved.back(), {buffer.view.data, saved.back().dtype, saved.back().shape, place})
        .wait();
    EXPECT_TRUE(same(download(buffer), random_bytes(3_MiB, saved.size() - 1)));
  }
}

}  // namespace
}  // namespace swapline::testing
