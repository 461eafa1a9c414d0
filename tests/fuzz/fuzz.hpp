#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "swapline/error.hpp"

namespace swapline::fuzz {

inline void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

/// Bad input may cause only this kind of error, whose message is safe to print.
inline void require_clean_refusal(const Error& error) {
  require(error.code() == ErrorCode::corrupt || error.code() == ErrorCode::newer_format,
          error.what());
  const auto is_control = [](unsigned char letter) { return letter < 0x20 || letter == 0x7F; };
  require(std::ranges::none_of(std::string_view(error.what()), is_control),
          "a message has no control characters");
}

/// Each fuzzer defines this.
void try_input(std::string_view input);

}  // namespace swapline::fuzz
