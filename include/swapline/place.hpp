#pragma once

#include <string>

namespace swapline {

/// A `cudaStream_t`. Null is the legacy default stream.
using Stream = void*;

/// Where memory lives and, on a GPU, the stream whose work so far a transfer must follow.
struct Place {
  int gpu = -1;
  Stream stream = nullptr;

  static constexpr Place host() { return {}; }
  static constexpr Place cuda(int gpu = 0, Stream stream = nullptr) { return {gpu, stream}; }

  constexpr bool on_host() const { return gpu < 0; }
  std::string name() const { return on_host() ? "host" : "cuda:" + std::to_string(gpu); }
  bool operator==(const Place&) const = default;
};

}  // namespace swapline
