#pragma once

#include <functional>
#include <optional>

#include "swapline/reader.hpp"
#include "tests/simulator/faulty_disk.hpp"
#include "tests/simulator/ledger.hpp"

namespace swapline::simulator {

/// Drives a workload, its checkpoints and its readers, and checks each answer against a ledger.
/// Its calls throw the store's own `Error`, or a `Violation`.
class Application {
 public:
  /// `seed` chooses the workload, the drives below `root`, and the retention.
  Application(const fs::path& root, std::uint64_t seed, Tally& tally);

  void open(const IoOptions& io, Dice& dice);
  /// One turn, or one request about checkpoints. After an error that should have changed nothing,
  /// it goes on.
  void act(Dice& dice);
  void close(Dice& dice);
  /// Takes note of the outcome of the checkpoint in flight, and lets go of everything.
  void abandon();

  void compare();
  /// The newest readable one that is older than the newest, or 0.
  std::uint64_t previous_checkpoint() const;
  void roll_back(std::uint64_t number);

  StoreOptions options;
  Ledger ledger;
  std::function<void(const Error&)> on_error;            // Sees those that are not thrown on.
  std::function<void(const CheckpointInfo&)> on_damage;  // Sees what is listed as damaged.
  std::function<void()> on_ledger_change = [] {};

 private:
  void take_turn(Dice& dice);
  void checkpoint(Dice& dice);
  void await_checkpoint();
  void delete_checkpoint(std::uint64_t number);
  void acknowledge();
  void reconcile();
  void go_on_from(const std::string& extra);
  void toggle_reader();

  Tally& tally_;
  std::unique_ptr<Workload> workload_;
  std::uint64_t checkpoint_rarity_;
  Story story_;
  std::optional<Transfer> in_flight_;
  std::optional<StoreReader> reader_;
  Bytes first_reading_;
};

}  // namespace swapline::simulator
