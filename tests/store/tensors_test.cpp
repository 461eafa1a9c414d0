#include <deque>
#include <map>
#include <random>
#include <thread>

#include "tests/support/faults.hpp"
#include "tests/support/property.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {
namespace {

class TensorsTest : public EachBackend {
 protected:
  Store open(std::uint64_t memory = 16_MiB) {
    return Store({.paths = {dir.path()}, .memory = memory, .io = faults.options(io())});
  }

  /// Counts requests from now on.
  std::shared_ptr<std::atomic<int>> count_requests() {
    auto count = std::make_shared<std::atomic<int>>();
    faults.on_request([count](aio::Request&) {
      ++*count;
      return std::nullopt;
    });
    return count;
  }

  Faults faults;
};
INSTANTIATE_TEST_SUITE_P(Backends, TensorsTest, all_routes(), name_of_param);

template <class Item>
std::vector<Item> cut_up(Bytes& bytes, std::size_t size) {
  std::vector<Item> items;
  for (std::size_t at = 0; at < bytes.size(); at += size)
    items.push_back({std::to_string(at), {&bytes[at], DType::u8, {size}}});
  return items;
}

TEST_P(TensorsTest, EveryTypeShapeAndNameSurvivesReopening) {
  const std::vector<Shape> shapes = {{}, {0}, {3, 0, 2}, {1}, {511}, {4097}, {1001, 1001}};
  std::map<std::string, std::pair<TensorInfo, Bytes>> expected;
  {
    Store store = open();
    for (unsigned code = 0; code < dtype_count; ++code) {
      for (const Shape& shape : shapes) {
        const auto dtype = static_cast<DType>(code);
        const std::string id = "../\n\"é/" + describe(dtype, shape) + std::string(1, '\0');
        Bytes bytes = random_bytes(bytes_of(dtype, count_of(shape)), expected.size());
        store.put(id, {bytes.data(), dtype, shape}).wait();
        expected[id] = {{dtype, shape}, bytes};
      }
    }
  }
  Store store = open();
  EXPECT_EQ(store.ids().size(), expected.size());
  for (const auto& [id, tensor] : expected) {
    EXPECT_EQ(store.info(id).dtype, tensor.first.dtype);
    EXPECT_EQ(store.info(id).shape, tensor.first.shape);
    EXPECT_TRUE(same(get(store, id), tensor.second)) << id;
  }
  EXPECT_EQ(names_in(dir.path()).size(), 3);
}

TEST_P(TensorsTest, BadRequestsAreRefusedByNameAndChangeNothing) {
  Store store = open();
  std::vector<float> values = random_floats(12, 1);
  std::vector<float> out(12);
  store.put("t", {values.data(), DType::f32, {3, 4}}).wait();
  const auto refused = [](const std::string& word, const std::function<void()>& call) {
    return fails_with(ErrorCode::invalid_argument, {word}, call);
  };
  EXPECT_TRUE(refused("f32[4, 3]", [&] { store.get("t", {out.data(), DType::f32, {4, 3}}); }));
  EXPECT_TRUE(refused("i32[3, 4]", [&] { store.get("t", {out.data(), DType::i32, {3, 4}}); }));
  EXPECT_TRUE(refused("pass the end", [&] { store.put_range("t", 1, view_of(out)); }));
  EXPECT_TRUE(refused("pass the end", [&] { store.get_range("t", ~0ULL, view_of(out)); }));
  EXPECT_TRUE(refused("no memory", [&] { store.put("t", {nullptr, DType::f32, {3}}); }));
  EXPECT_TRUE(refused(
      "2^48", [&] { store.put("t", {out.data(), DType::f32, {1ULL << 40U, 1ULL << 40U}}); }));
  EXPECT_TRUE(refused("empty", [&] { store.put("", view_of(out)); }));
  EXPECT_TRUE(refused("1024", [&] { store.put(std::string(1025, 'x'), view_of(out)); }));
  const std::vector<PutItem> half_bad = {{"t", view_of(out)}, {"u", {nullptr, DType::f32, {1}}}};
  EXPECT_TRUE(refused("\"u\"", [&] { store.put(half_bad); }));
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"\"u\""}, [&] { store.get("u", view_of(out)); }));
  EXPECT_TRUE(fails_with(ErrorCode::unknown_id, {"\"u\""}, [&] { store.erase("u"); }));
  store.get("t", view_of(out)).wait();
  EXPECT_EQ(out, values);
  store.close();
  EXPECT_TRUE(fails_with(ErrorCode::invalid_state, {"closed"}, [&] { store.contains("t"); }));
}

TEST_P(TensorsTest, SmallTensorsArePackedAndTheirIoIsCoalesced) {
  Store store = open(64_MiB);
  Bytes data = random_bytes(20'000 * 1000UL, 1);
  Bytes back(data.size());
  const auto requests = count_requests();
  store.put(cut_up<PutItem>(data, 1000)).wait();
  store.get(cut_up<GetItem>(back, 1000)).wait();
  EXPECT_TRUE(same(back, data));
  EXPECT_LE(*requests, GetParam() == "tmpfs" ? 40 : 29);  // Runs on tmpfs end at 1 MiB.
  EXPECT_LT(store.stats().bytes_written, data.size() + 64_KiB);
}

TEST_P(TensorsTest, SeparateSmallPutsGatherWhileTheDiskIsBusy) {
  Store store = open(64_MiB);
  Bytes data = random_bytes(5000 * 100UL, 1);
  faults.on_request([](aio::Request&) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return std::nullopt;
  });
  for (const PutItem& item : cut_up<PutItem>(data, 100)) store.put(item.id, item.tensor).detach();
  store.wait_all();
  EXPECT_LT(store.stats().bytes_written, 4 * data.size());
}

TEST_P(TensorsTest, FilesStopGrowingUnderOverwritesAndReopenings) {
  Bytes data = random_bytes(12'000'000, 1);
  std::vector<PutItem> items = cut_up<PutItem>(data, 6000);
  items.push_back({"large", view_of(data)});
  std::mt19937 random(1);
  for (int run = 0; run < 6; ++run) {
    Store store = open();
    for (int round = 0; round < 12; ++round) {
      std::ranges::shuffle(items, random);
      store.put(std::span(items).first(round == 0 ? items.size() : items.size() / 4)).wait();
      if (round % 4 == 0) store.commit();
    }
    // The committed values, the current ones, one batch in flight, and holes.
    EXPECT_LT(fs::file_size(dir / "swapline.data"), 4 * (2 * data.size())) << "in run " << run;
  }
}

TEST_P(TensorsTest, ThreadsShareAStore) {
  Store store = open();
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 6; ++thread) {
    threads.emplace_back([&store, thread] {
      for (int round = 0; round < 25; ++round) {
        const Bytes data = random_bytes(1 + round * 90'001, thread * 100 + round);
        put(store, std::to_string(thread), data);
        store.prefetch(std::to_string(thread));
        if (round % 10 == thread) store.commit();
        EXPECT_TRUE(same(get(store, std::to_string(thread)), data));
      }
    });
  }
}

TEST_P(TensorsTest, TwentyPrefetchesPassThroughTwoBuffersAndStarveNoDemand) {
  Store store = open(4_MiB);
  for (int index = 0; index <= 20; ++index)
    put(store, std::to_string(index), random_bytes(1_MiB, index));
  const std::uint64_t read_before = store.stats().bytes_read;
  for (int index = 0; index < 20; ++index) store.prefetch(std::to_string(index));
  EXPECT_TRUE(same(get(store, "20"), random_bytes(1_MiB, 20)));
  for (int index = 0; index < 20; ++index)
    EXPECT_TRUE(same(get(store, std::to_string(index)), random_bytes(1_MiB, index)));
  store.wait_all();
  EXPECT_EQ(store.stats().cache_hits, 20);
  EXPECT_EQ(store.stats().bytes_read - read_before, 21_MiB);
  EXPECT_EQ(store.stats().memory_in_use, 0);
}

TEST_P(TensorsTest, SkippedBranchesGiveUpTheirBuffers) {
  Store store = open(4_MiB);
  for (int index = 0; index < 40; ++index)
    put(store, std::to_string(index), random_bytes(1_MiB, index));
  for (int layer = 0; layer < 40; layer += 2) {
    store.wait_all();
    store.prefetch(std::to_string(layer));
    store.prefetch(std::to_string(layer + 1));
    const int taken = layer + layer / 2 % 2;
    EXPECT_TRUE(same(get(store, std::to_string(taken)), random_bytes(1_MiB, taken)));
  }
  EXPECT_GE(store.stats().cache_hits, 10);
  store.drop_prefetches();
  store.wait_all();
  EXPECT_EQ(store.stats().memory_in_use, 0);
}

TEST_P(TensorsTest, WholeTensorsSwapInAndOut) {
  Store store = open();
  for (const char* id : {"a", "b", "c", "d"}) put(store, id, Bytes(3_MiB, 1));
  put(store, "huge", Bytes(9_MiB));
  for (int round = 0; round < 3; ++round) {
    for (const auto& [id, next] : {std::pair("a", "b"), {"b", "c"}, {"c", "d"}, {"d", "a"}}) {
      SwappedTensor tensor = store.swap_in(id);
      store.prefetch(next);
      for (std::uint8_t& byte :
           std::span(static_cast<std::uint8_t*>(tensor.view.data), tensor.view.count()))
        byte *= 2;
      store.swap_out(std::move(tensor));
    }
  }
  for (const char* id : {"a", "b", "c", "d"}) EXPECT_TRUE(same(get(store, id), Bytes(3_MiB, 8)));
  EXPECT_TRUE(
      fails_with(ErrorCode::budget_too_small, {"huge", "9 MiB"}, [&] { store.swap_in("huge"); }));
}

/// A store beside a map, under calls that are never waited for one by one.
class StoreModel {
 public:
  void act() {
    const std::string id = std::to_string(pick(0, 5));
    const int action = expected_.contains(id) ? pick(0, 11) : 0;
    if (action <= 2) {
      expected_[id] =
          keep(random_bytes(pick<std::size_t>(0, pick({100UL, 20'000UL, 3_MiB})), buffers_.size()));
      store_->put(id, view_of(buffers_.back())).detach();
    } else if (action <= 7) {
      act_on_range(id, action <= 4);
    } else if (action == 8) {
      store_->prefetch(id);
    } else if (action == 9) {
      store_->erase(id);
      expected_.erase(id);
    } else if (action == 10) {
      store_->commit();
    } else {
      store_.reset();
      store_.emplace(options_);
    }
  }

  void check() {
    store_->wait_all();
    for (const auto& [actual, wanted] : reads_) require(same(*actual, wanted));
    RC_ASSERT(store_->ids().size() == expected_.size());
    for (const auto& [id, bytes] : expected_) require(same(get(*store_, id), bytes));
  }

 private:
  Bytes& keep(Bytes bytes) { return buffers_.emplace_back(std::move(bytes)); }

  void act_on_range(const std::string& id, bool writing) {
    Bytes& whole = expected_[id];
    const auto first = pick<long>(0, std::ssize(whole));
    Bytes& part = keep(random_bytes(pick<std::size_t>(0, whole.size() - first), buffers_.size()));
    if (writing) {
      std::ranges::copy(part, whole.begin() + first);
      store_->put_range(id, first, view_of(part)).detach();
    } else {
      reads_.emplace_back(&part,
                          Bytes(whole.begin() + first, whole.begin() + first + std::ssize(part)));
      store_->get_range(id, first, view_of(part)).detach();
    }
  }

  TempDir dir_;
  std::deque<Bytes> buffers_;
  std::vector<std::pair<const Bytes*, Bytes>> reads_;
  std::map<std::string, Bytes> expected_;
  StoreOptions options_{
      .paths = one_in(2) ? std::vector{dir_ / "a", dir_ / "b"} : std::vector{dir_.path()},
      .memory = pick({4_MiB, 16_MiB}),
      .io = {.threads = pick(1U, 3U), .queue_depth = pick({1U, 64U})}};
  std::optional<Store> store_{options_};
};

RC_GTEST_PROP(Tensors, BehaveLikeAMapInCallOrder, ()) {
  StoreModel model;
  for (int turn = 0; turn < 40; ++turn) model.act();
  model.check();
}

}  // namespace
}  // namespace swapline::testing
