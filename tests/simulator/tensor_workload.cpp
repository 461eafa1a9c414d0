#include <algorithm>
#include <map>

#include "tests/simulator/dice.hpp"
#include "tests/simulator/workload.hpp"
#include "tests/support/support.hpp"

namespace swapline::simulator {
namespace {

using testing::Bytes;
using testing::random_bytes;
using testing::view_of;

class TensorWorkload final : public Workload {
 public:
  std::string open(const StoreOptions& options, std::uint64_t /*seed*/) override {
    return store_.emplace(options).extra();
  }
  void close() override { store_->close(); }
  void abandon() override {
    if (store_) store_->abandon();
    store_.reset();
  }
  bool commits_on_close() const override { return true; }

  void take_turn(std::uint64_t seed) override { play(seed, &*store_); }
  bool can_go_on() override { return true; }

  void rewind(const Story& story) override {
    model_.clear();
    for (const std::uint64_t seed : story) play(seed, nullptr);
  }

  void compare() override {
    check(store_->ids().size() == model_.size(), "the store has {} tensors instead of {}",
          store_->ids().size(), model_.size());
    for (const auto& [id, expected] : model_) {
      check(store_->contains(id) && testing::get(*store_, id) == expected, "{} is wrong", id);
    }
  }

  Transfer checkpoint(const CheckpointOptions& options) override {
    store_->commit(options);
    return {};
  }
  std::vector<CheckpointInfo> checkpoints() override { return store_->checkpoints(); }
  std::string roll_back(std::uint64_t number) override {
    store_->roll_back(number);
    return store_->extra();
  }
  void delete_checkpoint(std::uint64_t number) override { store_->delete_checkpoint(number); }

 private:
  static Bytes invent_value(Dice& dice) {
    const std::uint64_t size = dice.one_in(150)
                                   ? 1_MiB + dice.below(5000)
                                   : dice.pick({0UL, 1UL, 511UL, 4096UL, 4097UL, dice.below(900),
                                                dice.below(9000), dice.below(60'000)});
    return random_bytes(size, dice.seed());
  }

  /// Every turn changes something, so that closing after one commits.
  void play(std::uint64_t seed, Store* store) {
    Dice dice(seed);
    if (model_.empty() || dice.one_in(2)) return put_batch(dice, store);
    auto& [id, value] = *std::next(model_.begin(), dice.below(model_.size()));
    if (!value.empty() && !dice.one_in(4)) return patch(id, value, dice, store);
    if (store != nullptr) store->erase(id);
    model_.erase(std::string(id));
  }

  void put_batch(Dice& dice, Store* store) {
    std::map<std::string, Bytes> values;
    for (auto left = dice.between(1, 4); left > 0; --left) {
      Bytes value = invent_value(dice);
      values[fmt::format("t{}", dice.below(8))] = std::move(value);
    }
    std::vector<PutItem> batch;
    for (auto& [id, value] : values) batch.push_back({id, view_of(value)});
    if (store != nullptr) store->put(batch).wait();
    for (auto& [id, value] : values) model_[id] = std::move(value);
  }

  static void patch(const std::string& id, Bytes& value, Dice& dice, Store* store) {
    const std::uint64_t first = dice.below(value.size());
    const std::uint64_t count = dice.between(1, value.size() - first);
    Bytes values = random_bytes(count, dice.seed());
    if (store != nullptr) {
      if (dice.one_in(2)) store->prefetch(id);
      Bytes before(count);
      store->get_range(id, first, view_of(before)).wait();
      check(std::equal(before.begin(), before.end(), &value[first]), "a range of {} is wrong", id);
      store->put_range(id, first, view_of(values)).wait();
    }
    std::ranges::copy(values, &value[first]);
  }

  std::map<std::string, Bytes> model_;
  std::optional<Store> store_;
};

}  // namespace

std::unique_ptr<Workload> make_tensor_workload() { return std::make_unique<TensorWorkload>(); }

}  // namespace swapline::simulator
