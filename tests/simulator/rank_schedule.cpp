#include <algorithm>

#include "tests/optimizer/reference.hpp"
#include "tests/simulator/schedules.hpp"
#include "tests/simulator/workload.hpp"
#include "tests/support/rank_threads.hpp"

namespace swapline::simulator {
namespace {

using namespace swapline::testing;

constexpr std::uint64_t elements = 3000;
constexpr std::uint64_t most_steps = 6;

template <class T>
std::vector<T> share_of(const std::vector<T>& whole, const Ranks& ranks) {
  const std::uint64_t width = whole.size() / elements;
  return {whole.begin() + elements * ranks.rank / ranks.count * width,
          whole.begin() + elements * (ranks.rank + 1) / ranks.count * width};
}

/// A job that shards one parameter, on a disk that fails loudly. Each step's checkpoint has a
/// serial of its own, which grows from life to life and is also the seed of its gradient.
class RankSchedule {
 public:
  RankSchedule(std::uint64_t seed, Tally& tally)
      : dice_(seed), tally_(tally), disk_(root_.path(), dice_.seed(), tally) {
    if (dice_.one_in(3)) paths_.push_back(root_ / "second");
    saved_[0] = {DType::bf16, DType::bf16, elements, 0,
                 narrowed(random_floats(elements, 0), DType::bf16)};
  }

  void run() {
    for (auto lives = dice_.between(2, 5); lives > 0; --lives) {
      Hazards hazards = Hazards::invent(dice_, false);
      hazards.fuse *= rank_count_;
      live(hazards, dice_.between(1, most_steps));
      if (dice_.one_in(2)) disk_.cut_power();
    }
    disk_.cut_power();
    live({}, 0);
    ++tally_["schedules of several ranks"];
  }

 private:
  void live(const Hazards& hazards, std::uint64_t steps) {
    if (dice_.one_in(3)) rank_count_ = dice_.between(1, 3);
    disk_.arm(hazards);
    resumed_.reset();
    std::vector<std::uint64_t> acknowledged(rank_count_);
    run_as_ranks(rank_count_, [&](const Ranks& ranks) {
      try {
        train(ranks, steps, acknowledged[ranks.rank]);
      } catch (const Error& error) {
        check(disk_.explains(error.code()), "nothing explains this {} error on rank {} of {}: {}",
              name_of(error.code()), ranks.rank, ranks.count, error.what());
      }
    });
    promised_ = std::max(promised_, std::ranges::min(acknowledged));
    first_serial_ += most_steps;
  }

  void train(const Ranks& ranks, std::uint64_t steps, std::uint64_t& acknowledged) {
    Bytes weights = share_of(saved_as(0).weights, ranks);
    OptimizerSwapper swapper({.paths = paths_,
                              .memory = minimum_memory,
                              .durable = true,
                              .ranks = ranks,
                              .io = {"threads", 1, 4, disk_.seams()},
                              .tile_elements = 1024},
                             AdamW{});
    const Shape shape = {weights.size() / 2};
    const FlatMember member{{weights.data(), DType::bf16, shape},
                            "w",
                            Shape{elements},
                            elements * ranks.rank / ranks.count};
    swapper.add_flat_partition(0, {&member, 1}, ranks.rank);
    const std::optional<Resumed> resumed = swapper.resume();
    std::vector model = {go_on_from(resumed ? std::stoull(resumed->extra) : 0)};
    check(weights == share_of(model[0].weights, ranks), "rank {} has wrong weights", ranks.rank);
    check(!resumed || same(state_of(swapper, "w", "exp_avg"), share_of(model[0].fields[0], ranks)),
          "rank {} has wrong state", ranks.rank);

    for (std::uint64_t serial = first_serial_; serial < first_serial_ + steps; ++serial) {
      model[0].gradient = narrowed(random_floats(elements, serial), DType::bf16);
      const Bytes gradient = share_of(*model[0].gradient, ranks);
      step_in_ram(model, {AdamW{}}, {});
      save_as(serial, model[0]);
      swapper.set_gradient("w", {gradient.data(), DType::bf16, shape});
      swapper.step();
      swapper.checkpoint({.extra = std::to_string(serial)}).wait();
      acknowledged = serial;
    }
  }

  RamParameter go_on_from(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    check(serial >= promised_, "every rank acknowledged {}, but one resumed {}", promised_, serial);
    check(resumed_.value_or(serial) == serial, "the ranks resumed different checkpoints");
    resumed_ = serial;
    return saved_.at(serial);
  }

  RamParameter saved_as(std::uint64_t serial) {
    const std::lock_guard lock(mutex_);
    return saved_.at(serial);
  }

  void save_as(std::uint64_t serial, const RamParameter& model) {
    const std::lock_guard lock(mutex_);
    saved_[serial] = model;
  }

  TempDir root_{"/dev/shm"};
  Dice dice_;
  Tally& tally_;
  FaultyDisk disk_;
  std::vector<fs::path> paths_ = {root_ / "first"};
  unsigned rank_count_ = dice_.between(2, 3);
  std::uint64_t first_serial_ = 1;
  std::uint64_t promised_ = 0;

  std::mutex mutex_;
  std::map<std::uint64_t, RamParameter> saved_;
  std::optional<std::uint64_t> resumed_;
};

}  // namespace

void run_rank_schedule(std::uint64_t seed, Tally& tally) { RankSchedule(seed, tally).run(); }

}  // namespace swapline::simulator
