#pragma once

#include <map>
#include <optional>
#include <vector>

#include "tests/optimizer/reference.hpp"
#include "tests/simulator/dice.hpp"
#include "tests/simulator/workload.hpp"

namespace swapline::simulator {

using testing::Bytes;
using testing::RamParameter;

/// Every value of a run, by a name that can be shown.
using Values = std::map<std::string, Bytes>;

/// A model and its optimizer's settings.
struct Recipe {
  struct Parameter {
    std::string id;
    bool stored;
    bool flat;
    RamParameter initial;
  };

  explicit Recipe(std::uint64_t seed);

  std::uint64_t tile_elements;
  StateKind state;
  std::vector<std::uint64_t> rule_kinds;
  std::vector<Parameter> parameters;
};

/// An edit to some weights, a new tensor beside the optimizer, or else a step.
struct Turn {
  struct Piece {
    std::size_t parameter;
    Bytes values;
    std::uint64_t first = 0;
    bool lent = false;
  };

  Turn(const Recipe& recipe, std::uint64_t seed);

  std::optional<Piece> edit;
  Bytes note;
  std::vector<Rule> rules;
  std::vector<Piece> gradients;
  StepOptions options;
};

/// What a recipe and its turns should lead to.
class Oracle {
 public:
  virtual ~Oracle() = default;
  virtual void take(const Turn& turn) = 0;
  virtual Values values() = 0;
  virtual const Bytes& callers_weights(std::size_t parameter) const = 0;
};

/// Exact state only: whole arrays, with no tiles, log or threads.
std::unique_ptr<Oracle> make_ram_oracle(const Recipe& recipe);

/// A recipe on a real swapper. With a scratch store and no faults, it is compact state's oracle.
class Trainee final : public Oracle {
 public:
  /// `seed` chooses the log's length, the cache's room, and what overlaps.
  Trainee(const Recipe& recipe, const StoreOptions& options, std::optional<std::uint64_t> seed);

  void take(const Turn& turn) override;
  Values values() override;
  const Bytes& callers_weights(std::size_t parameter) const override { return weights_[parameter]; }

  OptimizerSwapper& swapper() { return *swapper_; }
  const std::string& extra() const { return extra_; }

 private:
  void add(std::size_t index);
  void leave_cache_room(std::uint64_t room);
  void write_weights(std::size_t index, const Bytes& values);
  void step(const Turn& turn);
  bool sometimes(std::uint64_t chances) { return dice_ && dice_->one_in(chances); }

  const Recipe& recipe_;
  std::optional<Dice> dice_;
  std::string extra_;
  std::vector<Bytes> weights_;
  std::vector<std::vector<Turn::Piece>> gradients_;  // Kept, since an update may still use them.
  std::optional<OptimizerSwapper> swapper_;
};

Rule make_rule(std::uint64_t kind, double lr);

/// Adds what both kinds of oracle say about a parameter, except its state.
void describe(Values& values, const std::string& id, const Bytes& weights, std::uint64_t steps,
              float scale);
Bytes bytes_in(const std::vector<float>& values);

}  // namespace swapline::simulator
