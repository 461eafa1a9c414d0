#include "tests/support/gpu.hpp"

#include <unistd.h>

#include <future>
#include <set>
#include <thread>

#include "tests/support/faults.hpp"

namespace swapline::testing {
namespace {

using namespace std::chrono_literals;

class GpuPipeline : public EachGpu {
 protected:
  Store open(std::uint64_t memory = 16_MiB) {
    return Store({.paths = {dir.path()}, .memory = memory, .io = faults.options(io())});
  }

  /// Holds up the disk until the result is destroyed.
  std::shared_ptr<void> pause_disk() {
    auto resume = std::make_shared<std::promise<void>>();
    faults.on_request([resumed = resume->get_future().share()](aio::Request&) {
      resumed.wait();
      return std::nullopt;
    });
    return resume;
  }

  Faults faults;
};
INSTANTIATE_TEST_SUITE_P(Gpus, GpuPipeline, all_gpus(), name_of_param);

TEST_P(GpuPipeline, TensorsOfAnySizePassThroughASmallPool) {
  for (const std::uint64_t memory : {4_MiB, 64_MiB}) {
    Store store = open(memory);
    for (const std::size_t size : {1UL, 4097UL, 1_MiB, 150_MiB + 13}) {
      const Bytes data = random_bytes(size, size);
      const Array back = upload(Bytes(size));
      store.put("t", upload(data).view).wait();
      EXPECT_TRUE(same(get(store, "t"), data));
      store.get("t", back.view).wait();
      EXPECT_TRUE(same(download(back), data));
    }
    EXPECT_TRUE(capability(store.report(), "GPU").in_use);
  }
}

TEST_P(GpuPipeline, AStreamWaitsForAReadFromTmpfs) {
  if (!roomy_tmpfs()) GTEST_SKIP() << "this needs 1 GiB in /dev/shm";
  const TempDir in_memory("/dev/shm");
  Store store({.paths = {in_memory.path()}, .memory = 64_MiB, .io = io()});
  const Bytes data = random_bytes(100_MiB + 13, 1);
  const Array source = upload(data);
  const Array back = upload(Bytes(data.size()));
  const Array copied = upload(Bytes(data.size()));
  const Place place = back.view.place;
  Transfer writing = store.put("t", source.view);
  Transfer reading = store.get("t", back.view);
  reading.order_before(place.stream);
  gpu->copy(place, copied.view.data, back.view.data, data.size());
  gpu->synchronize(place);
  EXPECT_TRUE(same(download(copied), data));
  store.wait_all();
}

TEST_P(GpuPipeline, TmpfsIsMovedInRequestsThatSuitOneCore) {
  if (!roomy_tmpfs()) GTEST_SKIP() << "this needs 1 GiB in /dev/shm";
  const TempDir in_memory("/dev/shm");
  Store store({.paths = {in_memory / "store"}, .durable = false, .io = faults.options(io())});
  FileIo files(256_MiB, faults.options(io()));
  Bytes data = random_bytes(16_MiB, 1);
  const Array array = upload(data);
  std::set<std::size_t> sizes;
  faults.on_request([&](aio::Request& request) {
    sizes.insert(request.size);
    return std::nullopt;
  });
  for (const TensorView& view : {array.view, TensorView{data.data(), DType::u8, {data.size()}}}) {
    store.put("t", view).wait();
    store.get("t", view).wait();
    files.write(in_memory / "plain", 0, view.data, data.size(), view.place).wait();
    files.read(in_memory / "plain", 0, view.data, data.size(), view.place).wait();
  }
  faults.heal();
  EXPECT_THAT(sizes, ::testing::ElementsAre(1_MiB));
}

TEST_P(GpuPipeline, PlainFilesAndRangesWork) {
  const Bytes data = random_bytes(21_MiB + 7, 1);
  const Array source = upload(data);
  const Array back = upload(Bytes(data.size()));
  FileIo files(16_MiB, io());
  files.write(dir / "plain", 3, source.view.data, data.size(), source.view.place).wait();
  files.read(dir / "plain", 3, back.view.data, data.size(), back.view.place).wait();
  EXPECT_TRUE(same(download(back), data));

  Store store = open();
  put(store, "t", Bytes(30_MiB));
  const Array range = upload(Bytes(data.size()));
  store.put_range("t", 12'345, source.view).detach();
  store.get_range("t", 12'345, range.view).wait();
  EXPECT_TRUE(same(download(range), data));
}

TEST_P(GpuPipeline, ABatchMixesTheHostAndEveryGpu) {
  Store store = open();
  std::vector<Array> arrays;
  std::vector<PutItem> puts;
  std::vector<GetItem> gets;
  Bytes host = random_bytes(5000, 1000);
  for (int index = 0; index < 300; ++index) {
    const int count = gpu->runtime()->count();
    puts.push_back(
        {std::to_string(index),
         arrays.emplace_back(upload(random_bytes(1 + index * 311, index), index % count)).view});
    gets.push_back({std::to_string(index),
                    arrays.emplace_back(upload(Bytes(1 + index * 311), (index + 1) % count)).view});
  }
  puts.push_back({"host", view_of(host)});
  const Transfer writing = store.put(puts);
  store.get(gets).wait();
  for (std::size_t index = 0; index < gets.size(); ++index) {
    ASSERT_TRUE(same(download(arrays[2 * index + 1]), download(arrays[2 * index])));
  }
  EXPECT_TRUE(same(get(store, "host"), host));
}

TEST_P(GpuPipeline, AnotherGpuCanJoinWhileTransfersAreUnderWay) {
  Store store = open(64_MiB);
  const Bytes data = random_bytes(25_MiB + 13, 1);
  const Bytes other = random_bytes(data.size(), 2);
  put(store, "t", data);
  for (int index = 0; index < gpu->runtime()->count(); ++index) {
    const Array waiting = upload(Bytes(data.size()), std::max(index - 1, 0));
    const Array joining = upload(other, index);
    gpu->stall(waiting.view.place, 300ms);
    const Transfer reading = store.get("t", waiting.view);
    reading.done(100ms);  // By now its data fills the ring that is to be shared.
    store.put("other", joining.view).wait();
    reading.wait();
    EXPECT_TRUE(same(download(waiting), data));
    EXPECT_TRUE(same(get(store, "other"), other));
  }
  // Their rings have left half of the 48 MiB beside staging, in one piece.
  put(store, "whole", Bytes(24_MiB));
  EXPECT_EQ(store.swap_in("whole").view.bytes(), 24_MiB);
}

TEST_P(GpuPipeline, APutRightAfterASlowKernelStoresTheFinalValues) {
  Store store = open();
  const Bytes final_values = random_bytes(9_MiB, 1);
  const Array result = upload(final_values);
  for (const Stream stream : {Stream(), gpu->new_stream(0)}) {
    Array tensor = upload(Bytes(final_values.size()));
    tensor.view.place.stream = stream;
    store.put("t", tensor.view).wait();
    gpu->stall(tensor.view.place, 200ms);
    gpu->copy(tensor.view.place, tensor.view.data, result.view.data, final_values.size());
    const Transfer writing = store.put("t", tensor.view);
    EXPECT_FALSE(writing.done());
    EXPECT_TRUE(same(get(store, "t"), final_values));
  }
}

TEST_P(GpuPipeline, AGetDoesNotOverwriteWhatTheStreamHasYetToRead) {
  Store store = open();
  const Bytes old_values = random_bytes(1_MiB, 1);
  put(store, "t", random_bytes(1_MiB, 2));
  Array tensor = upload(old_values);
  const Array copy = upload(Bytes(1_MiB));
  store.put("warm", tensor.view).wait();
  tensor.view.place.stream = gpu->new_stream(0);
  gpu->stall(tensor.view.place, 100ms);
  gpu->copy(tensor.view.place, copy.view.data, tensor.view.data, 1_MiB);
  store.get("t", tensor.view).wait();
  EXPECT_TRUE(same(download(copy), old_values));
}

TEST_P(GpuPipeline, AStreamWaitsForAGetWhileTheHostGoesOn) {
  Store store = open();
  const Bytes data = random_bytes(12_MiB, 1);
  const Array tensor = upload(Bytes(data.size()));
  const Array consumed = upload(Bytes(data.size()));
  const Place consumer = Place::cuda(0, gpu->new_stream(0));
  store.put("t", upload(data).view).wait();

  auto paused = pause_disk();
  const Transfer reading = store.get("t", tensor.view);
  reading.order_before(consumer.stream);
  gpu->copy(consumer, consumed.view.data, tensor.view.data, data.size());
  EXPECT_FALSE(reading.done(50ms));
  paused.reset();
  gpu->synchronize(consumer);
  EXPECT_TRUE(same(download(consumed), data));
}

TEST_P(GpuPipeline, NoBacklogBlocksACallOrChangesTheOrder) {
  Store store = open(4_MiB);
  constexpr std::size_t count = 1500;
  const Bytes data = random_bytes(count * 100, 1);
  const Array result = upload(data);
  Array tensor = upload(Bytes(data.size()));
  const Array back = upload(Bytes(data.size()));
  const Array consumed = upload(Bytes(data.size()));
  const auto part = [](const Array& array, std::size_t index) {
    return TensorView{array.memory.get() + index * 100, DType::u8, {100}, array.view.place};
  };
  tensor.view.place.stream = gpu->new_stream(0);
  store.put("warm", tensor.view).wait();

  auto paused = pause_disk();
  for (std::size_t index = 0; index < count; ++index) {
    // The last one is enqueued long after its call, and must still follow the stream.
    if (index + 1 == count) gpu->stall(tensor.view.place, 1s);
    if (index % 100 == 0 || index + 1 == count) {
      const std::size_t size = index + 1 == count ? 100 : std::min(100UL, count - 1 - index) * 100;
      gpu->copy(tensor.view.place, part(tensor, index).data, part(result, index).data, size);
    }
    store.put(std::to_string(index), part(tensor, index)).detach();
  }
  // Backwards, so that the copies cannot be merged, and are more than the queue takes.
  std::vector<GetItem> gets;
  for (std::size_t index = count; index-- > 0;)
    gets.push_back({std::to_string(index), part(back, index)});
  const Transfer reading = store.get(gets);
  EXPECT_FALSE(reading.done());
  paused.reset();

  gpu->block_the_driver(back.view.place);
  reading.order_before(nullptr);
  gpu->copy(back.view.place, consumed.view.data, back.view.data, data.size());
  EXPECT_TRUE(same(download(consumed), data));
}

TEST_P(GpuPipeline, AStreamCanReuseTheSourceOfAPutThatItWaitsFor) {
  Store store = open();
  const Bytes data = random_bytes(40_MiB, 1);
  const Array zeros = upload(Bytes(data.size()));
  const Array tensor = upload(data);
  const Transfer writing = store.put("t", tensor.view);
  writing.order_before(nullptr);
  gpu->copy(tensor.view.place, tensor.view.data, zeros.view.data, data.size());
  EXPECT_TRUE(same(get(store, "t"), data));
  gpu->synchronize(tensor.view.place);
}

TEST_P(GpuPipeline, CallsThatLockTheDriverDoNotDeadlockWithAWaitingStream) {
  Store store = open();
  const Bytes data = random_bytes(12_MiB, 1);
  const Array tensor = upload(Bytes(data.size()));
  const Array crowd = upload(Bytes(1_KiB));
  store.put("t", upload(data).view).wait();
  std::vector<Place> consumers;
  while (consumers.size() < 40) consumers.push_back(Place::cuda(0, gpu->new_stream(0)));

  const std::jthread disk([paused = pause_disk()]() mutable {
    std::this_thread::sleep_for(300ms);
    paused.reset();
  });
  // These end, and let go of their events, on the workers while the driver is locked.
  for (int count = 0; count < 5; ++count) store.get_range("t", 0, crowd.view).detach();
  const Transfer reading = store.get("t", tensor.view);
  for (const Place consumer : consumers) reading.order_before(consumer.stream);
  gpu->copy(consumers[0], crowd.view.data, tensor.view.data, 1_KiB);
  gpu->block_the_driver(consumers[0]);
  reading.wait();
  EXPECT_TRUE(same(download(tensor), data));
}

TEST_P(GpuPipeline, AFailedReadReleasesTheStreamLeavesNanAndSparesLaterTransfers) {
  Store store = open();
  const Bytes data = random_bytes(20_MiB, 1);
  const Array tensor = upload(Bytes(data.size()));
  put(store, "t", data);
  faults.fail_data(Direction::read, EIO);
  EXPECT_TRUE(fails_with(ErrorCode::io, {"\"t\""}, [&] {
    const Transfer reading = store.get("t", tensor.view);
    reading.order_before(nullptr);
    gpu->synchronize(tensor.view.place);
    reading.wait();
  }));
  EXPECT_TRUE(same(download(tensor), Bytes(data.size(), 0xFF)));
  faults.heal();
  store.get("t", tensor.view).wait();
  EXPECT_TRUE(same(download(tensor), data));
}

TEST_P(GpuPipeline, MemoryThatIsNotOnTheNamedGpuIsRefused) {
  Store store = open();
  Bytes host(100);
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"\"t\"", "cuda:0"},
                         [&] { store.put("t", {host.data(), DType::u8, {100}, Place::cuda()}); }));
  EXPECT_TRUE(fails_with(ErrorCode::invalid_argument, {"no cuda:99"}, [&] {
    store.put("t", {host.data(), DType::u8, {100}, Place::cuda(99)});
  }));
  EXPECT_FALSE(store.contains("t"));
}

TEST_P(GpuPipeline, AGraphCaptureIsNeitherJoinedNorSpoiled) {
  Store store = open();
  const Bytes data = random_bytes(12_MiB, 1);
  Array tensor = upload(data);
  tensor.view.place.stream = gpu->new_stream(0);
  store.put("t", tensor.view).wait();
  TensorView captured = tensor.view;
  captured.place.stream = gpu->new_stream(0);

  gpu->stall(tensor.view.place, 400ms);  // Long enough for the GPU's health to be polled.
  const Transfer pending = store.put("t", tensor.view);
  gpu->capture(captured.place, [&] {
    EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"\"t\"", "CUDA graph"},
                           [&] { store.get("t", captured); }));
    pending.wait();
  });
  EXPECT_TRUE(same(get(store, "t"), data));
}

TEST_P(GpuPipeline, AGpuFaultFailsTheWaitersAndKeepsTheOldValue) {
  const auto crash_during_a_put = [this] {
    bool as_expected = false;
    {
      Store store = open();
      const Array tensor = upload(random_bytes(12_MiB, 1));
      store.put("t", tensor.view).wait();
      gpu->crash(tensor.view.place, 200ms);
      const Transfer pending = store.put("t", tensor.view);
      std::vector<Transfer> backlog(40);
      for (Transfer& one : backlog) one = store.put("t", tensor.view);
      const auto fails = [](const Transfer& one) {
        return fails_with(ErrorCode::device, {}, [&] { one.wait(); });
      };
      as_expected =
          fails_with(ErrorCode::device, {}, [&] { backlog.back().order_before(nullptr); }) &&
          std::ranges::all_of(backlog, fails) &&
          fails_with(ErrorCode::device, {}, [&] { pending.wait(); }) &&
          fails_with(ErrorCode::device, {}, [&] { store.put("t", tensor.view).wait(); }) &&
          same(get(store, "t"), random_bytes(12_MiB, 1));
    }
    fs::remove_all(dir.path());
    ::_exit(as_expected ? 0 : 1);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, since the fault is for good.
  EXPECT_EXIT(crash_during_a_put(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace swapline::testing
