#include "aio/async/task.hpp"

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <thread>

namespace swapline::testing {
namespace {

struct FinishOnAnotherThread : std::suspend_always {
  std::function<void()>* afterwards;

  void await_suspend(std::coroutine_handle<> coroutine) const {
    const std::function<void()>& then = *afterwards;  // This object goes with the frame.
    std::thread([coroutine] { coroutine.resume(); }).join();
    then();
  }
};

aio::Detached end_elsewhere([[maybe_unused]] std::shared_ptr<int> held,
                            std::function<void()>* afterwards) {
  co_await FinishOnAnotherThread{{}, afterwards};
}

TEST(Coroutines, ADetachedOneIsFreedByTheThreadThatEndsIt) {
  const auto held = std::make_shared<int>();
  long owners = 0;
  std::function<void()> count_owners = [&] { owners = held.use_count(); };
  aio::Detached coroutine = end_elsewhere(held, &count_owners);
  EXPECT_EQ(owners, 0);
  std::move(coroutine).start();
  EXPECT_EQ(owners, 1);
}

}  // namespace
}  // namespace swapline::testing
