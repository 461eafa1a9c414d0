#include "tests/simulator/training.hpp"

namespace swapline::simulator {
namespace {

class TrainingWorkload final : public Workload {
 public:
  explicit TrainingWorkload(std::uint64_t seed) : recipe_(seed) {}

  std::string open(const StoreOptions& options, std::uint64_t seed) override {
    return trainee_.emplace(recipe_, options, seed).extra();
  }
  void close() override { swapper().close(); }
  void abandon() override {
    trainee_.reset();
    oracle_.reset();
  }
  bool commits_on_close() const override { return false; }

  void take_turn(std::uint64_t seed) override {
    // One parameter of the step before, whose others may still be updating.
    const std::size_t index = seed % recipe_.parameters.size();
    if (const Recipe::Parameter& parameter = recipe_.parameters[index]; !parameter.stored) {
      swapper().wait_for(parameter.id);
      check(trainee_->callers_weights(index) == oracle_->callers_weights(index),
            "the weights of {} are wrong", parameter.id);
    }
    const Turn turn(recipe_, seed);
    trainee_->take(turn);
    oracle_->take(turn);
  }

  bool can_go_on() override {
    try {
      swapper().clear_gradients();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  void rewind(const Story& story) override {
    const StoreOptions scratch{.paths = {oracle_folder_.path()},
                               .memory = minimum_memory,
                               .durable = false,
                               .io = {"threads", 1, 1}};
    oracle_ = recipe_.state == StateKind::exact
                  ? make_ram_oracle(recipe_)
                  : std::make_unique<Trainee>(recipe_, scratch, std::nullopt);
    for (const std::uint64_t seed : story) oracle_->take(Turn(recipe_, seed));
  }

  void compare() override {
    Values actual = trainee_->values();
    for (const auto& [name, expected] : oracle_->values())
      check(actual[name] == expected, "this is wrong: {}", name);
  }

  Transfer checkpoint(const CheckpointOptions& options) override {
    return swapper().checkpoint(options);
  }
  std::vector<CheckpointInfo> checkpoints() override { return swapper().checkpoints(); }
  std::string roll_back(std::uint64_t number) override { return swapper().roll_back(number).extra; }
  void delete_checkpoint(std::uint64_t number) override { swapper().delete_checkpoint(number); }

 private:
  OptimizerSwapper& swapper() { return trainee_->swapper(); }

  Recipe recipe_;
  testing::TempDir oracle_folder_{"/dev/shm"};
  std::optional<Trainee> trainee_;
  std::unique_ptr<Oracle> oracle_;
};

}  // namespace

std::unique_ptr<Workload> make_training_workload(std::uint64_t seed) {
  return std::make_unique<TrainingWorkload>(seed);
}

}  // namespace swapline::simulator
