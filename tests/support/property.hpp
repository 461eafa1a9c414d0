#pragma once

#include <gtest/gtest.h>

// RapidCheck uses std::aligned_storage, which C++23 deprecates.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
#include <rapidcheck.h>
#include <rapidcheck/gtest.h>
#pragma GCC diagnostic pop

namespace swapline::testing {

/// A number from `least` to `most`, over the whole range from the first case on.
template <class T>
T pick(T least, T most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange<T>(least, most + 1));
}

template <class T>
T pick(std::initializer_list<T> choices) {
  return choices.begin()[pick<std::size_t>(0, choices.size() - 1)];
}

inline bool one_in(int chances) { return pick(1, chances) == chances; }

inline void require(const ::testing::AssertionResult& result) {
  if (!result) RC_FAIL(result.message());
}

}  // namespace swapline::testing
