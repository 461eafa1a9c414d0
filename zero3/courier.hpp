#pragma once

#include <functional>
#include <optional>

#include "aio/operations.hpp"

namespace swapline::zero3 {

/// The thread that talks to the swapper and to the other ranks while the layers compute. It runs
/// errands in order, which keeps the ranks' collectives matched. After one fails, so do the rest.
class Courier {
 public:
  Transfer send(std::function<void()> errand);

  /// Runs `pass`, and waits for its errands even if it throws. Throws the first failure.
  void during(const std::function<void()>& pass);

 private:
  aio::Task run(std::function<void()> errand);

  std::exception_ptr failure_;
  aio::Workers thread_{"swapline-zero3", 1};
  std::optional<aio::Operations> errands_;
};

}  // namespace swapline::zero3
