#pragma once

#include <fmt/core.h>

#include <memory>
#include <stdexcept>
#include <vector>

#include "swapline/store.hpp"

namespace swapline::simulator {

/// The store broke a promise.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Args>
void check(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) throw Violation(fmt::format(format, std::forward<Args>(args)...));
}

/// The seeds of the turns that have led to a state. They determine it.
using Story = std::vector<std::uint64_t>;

/// An application, and a model in RAM of what its store should hold.
class Workload {
 public:
  virtual ~Workload() = default;

  /// Returns the extra of the checkpoint that it goes on from. `seed` varies what must not matter.
  virtual std::string open(const StoreOptions& options, std::uint64_t seed) = 0;
  virtual void close() = 0;
  /// Lets go of the files, without committing. It may be closed already.
  virtual void abandon() = 0;
  virtual bool commits_on_close() const = 0;

  /// Changes the store and the model alike. If it throws, the model has not changed.
  virtual void take_turn(std::uint64_t seed) = 0;
  /// After a turn has thrown: whether the store claims that nothing has changed.
  virtual bool can_go_on() = 0;
  /// Sets the model alone to the end of a story.
  virtual void rewind(const Story& story) = 0;
  /// Checks every bit of the store against the model.
  virtual void compare() = 0;

  virtual Transfer checkpoint(const CheckpointOptions& options) = 0;
  virtual std::vector<CheckpointInfo> checkpoints() = 0;
  virtual std::string roll_back(std::uint64_t number) = 0;  // Returns its extra.
  virtual void delete_checkpoint(std::uint64_t number) = 0;
};

std::unique_ptr<Workload> make_tensor_workload();
std::unique_ptr<Workload> make_training_workload(std::uint64_t seed);

}  // namespace swapline::simulator
