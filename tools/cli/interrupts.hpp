#pragma once

#include <exception>

// Lets Ctrl-C unwind a command that has drafts to remove.
namespace swapline::cli {

struct Interrupted : std::exception {
  /// Dies of the signal, as a shell expects.
  static int end_process();
};

/// From now on the first SIGINT, SIGTERM or SIGHUP only makes `throw_if_interrupted` throw.
void defer_interrupts();
void throw_if_interrupted();

}  // namespace swapline::cli
