#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "swapline/tensor.hpp"

namespace swapline {

/// The numbers are part of the file format.
enum class SwapKind : std::uint8_t {
  named = 0,           // A parameter whose ID is its name.
  unnamed = 1,         // A parameter known by group and position: "group0/param3".
  member = 2,          // A parameter within a flat partition.
  flat_partition = 3,  // Known by group, place in the group, and rank: "group0/flat1/rank0".
  tensor = 4,          // Not a parameter; put into the store directly.
};

std::string_view name_of(SwapKind kind);

/// What is kept under an ID.
struct SwapInfo {
  std::string id;
  SwapKind kind = SwapKind::tensor;
  DType dtype = DType::f32;  // Of the weights. A flat partition's is that of its fp32 master.
  Shape shape{};
  std::uint64_t first = 0;  // It may be a slice: `count` elements of `shape` from here.
  std::uint64_t count = 0;
  std::uint64_t offset = 0;  // A member's place in its partition, in elements.
  std::size_t group = 0;
  std::uint64_t steps = 0;             // Updates so far; for a partition, the most of any member.
  float scale = 1;                     // An f8_e4m3 weight stands for its value times this.
  std::vector<std::string> fields{};   // "master", if there is one, and then the rule's.
  std::vector<std::string> aliases{};  // The other IDs of a tied parameter.
  std::vector<SwapInfo> members{};
  bool compact = false;
  std::uint64_t state_bytes = 0;  // Of a snapshot, without the log.
};

}  // namespace swapline
