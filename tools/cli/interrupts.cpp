#include "tools/cli/interrupts.hpp"

#include <atomic>
#include <csignal>
#include <initializer_list>

namespace swapline::cli {
namespace {

std::atomic<int> received = 0;

}  // namespace

int Interrupted::end_process() {
  std::raise(received);
  return 128 + received;
}

void defer_interrupts() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // As under nohup.
    action.sa_handler = [](int number) { received = number; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    ::sigaction(signal, &action, nullptr);
  }
}

void throw_if_interrupted() {
  if (received != 0) throw Interrupted();
}

}  // namespace swapline::cli
