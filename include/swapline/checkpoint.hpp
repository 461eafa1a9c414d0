#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <variant>

#include "swapline/units.hpp"

namespace swapline {

struct CheckpointOptions {
  static constexpr std::uint64_t largest_extra = 256_MiB;

  /// Optional. It replaces an older checkpoint of the same name once it is durable.
  std::string name{};
  /// Any bytes, saved atomically with the state: a scheduler, the data position, RNG state.
  std::string extra{};
};

/// How many of the newest checkpoints stay. Named and unnamed ones are counted apart.
struct Retention {
  unsigned unnamed = 1;
  unsigned named = std::numeric_limits<unsigned>::max();
};

struct CheckpointInfo {
  std::uint64_t number = 0;  // Grows with each checkpoint, not always by one.
  std::string name{};
  std::uint64_t step = 0;
  std::int64_t unix_seconds = 0;
  std::string damage{};  // If not empty, why its manifest cannot be read.
};

/// A checkpoint's number, or its name.
using CheckpointId = std::variant<std::uint64_t, std::string>;

}  // namespace swapline
