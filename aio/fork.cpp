#include "aio/fork.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

#include "aio/fail.hpp"

namespace swapline::aio {
namespace {

struct ForkState {
  std::mutex mutex;
  std::vector<int> descriptors;
  unsigned generation = 0;
};

ForkState& fork_state();

void enter_child() {
  ForkState& state = fork_state();
  ++state.generation;
  for (const int descriptor : state.descriptors) ::close(descriptor);
  state.descriptors.clear();
  state.mutex.unlock();
}

ForkState& fork_state() {
  // Never destroyed: objects with static lifetime may close their files after it would be.
  static ForkState* const state = [] {
    pthread_atfork([] { fork_state().mutex.lock(); }, [] { fork_state().mutex.unlock(); },
                   enter_child);
    return new ForkState;
  }();
  return *state;
}

}  // namespace

HomeProcess::HomeProcess() : generation_(fork_state().generation) {}

bool HomeProcess::is_current() const { return generation_ == fork_state().generation; }

void HomeProcess::require() const {
  if (is_current()) return;
  fail(ErrorCode::invalid_state,
       "this object belongs to the parent process; a forked child must open its own");
}

void close_in_children(int descriptor) {
  const std::lock_guard lock(fork_state().mutex);
  fork_state().descriptors.push_back(descriptor);
}

void keep_in_children(int descriptor) {
  const std::lock_guard lock(fork_state().mutex);
  std::erase(fork_state().descriptors, descriptor);
}

}  // namespace swapline::aio
