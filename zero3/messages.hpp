#pragma once

#include <cstring>
#include <span>

#include "aio/fail.hpp"
#include "swapline/collectives.hpp"

namespace swapline::zero3 {

/// Replaces each value with `join` over all ranks, in their order, so that all get the same bits.
template <class T, class Join>
void combine(Collectives& ranks, std::span<T> values, Join join) {
  const std::vector<std::string> messages =
      ranks.exchange({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
  for (const std::string& message : messages) {
    if (message.size() != values.size_bytes()) {
      fail(ErrorCode::invalid_state, "the ranks are not making the same calls in the same order");
    }
    for (std::size_t index = 0; index < values.size(); ++index) {
      T theirs;
      std::memcpy(&theirs, &message[index * sizeof theirs], sizeof theirs);
      values[index] =
          &message == messages.data() ? theirs : static_cast<T>(join(values[index], theirs));
    }
  }
}

}  // namespace swapline::zero3
