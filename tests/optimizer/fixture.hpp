#pragma once

#include <map>

#include "tests/optimizer/reference.hpp"
#include "tests/support/faults.hpp"

namespace swapline::testing {

/// A swapper, and the weights and gradients of the application that uses it.
class SwapperTest : public ::testing::Test {
 protected:
  /// Closes the swapper before, if there is one.
  OptimizerSwapper& open(const Rule& rule = AdamW{}) {
    swapper.reset();
    options.io = faults.options();
    return swapper.emplace(options, rule);
  }

  /// Makes the weights, always the same for a name, and registers them.
  Bytes& add(const std::string& name, std::size_t count, DType dtype = DType::bf16,
             const ParameterOptions& extra = {}) {
    Bytes& bytes = weights[name] = narrowed(random_floats(count, name.size()), dtype);
    swapper->add(name, {bytes.data(), dtype, {count}}, extra);
    return bytes;
  }

  void give_gradient(const std::string& name, DType dtype = DType::bf16) {
    const std::size_t count = swapper->info(name).count;
    Bytes& bytes = gradients[name] = narrowed(random_floats(count, swapper->steps_done()), dtype);
    swapper->set_gradient(name, {bytes.data(), dtype, {count}});
  }

  void train(const std::string& name, int steps = 1, DType gradient_type = DType::bf16) {
    for (; steps > 0; --steps) {
      give_gradient(name, gradient_type);
      ASSERT_TRUE(swapper->step().applied);
    }
  }

  struct Traffic {
    double read;
    double written;
  };

  /// The bytes that `action` moves, divided by `per`.
  Traffic traffic_of(const std::function<void()>& action, double per = 1) {
    const Stats before = swapper->stats();
    action();
    const Stats after = swapper->stats();
    return {static_cast<double>(after.bytes_read - before.bytes_read) / per,
            static_cast<double>(after.bytes_written - before.bytes_written) / per};
  }

  TempDir dir;
  Faults faults;
  SwapperOptions options{.paths = {dir.path()}, .memory = 4_MiB, .durable = true};
  std::map<std::string, Bytes> weights;
  std::map<std::string, Bytes> gradients;
  std::optional<OptimizerSwapper> swapper;
};

}  // namespace swapline::testing
