#pragma once

#include <array>
#include <cstddef>

// Compiles one loop for each vector unit, so that the choice can be made at run time.
namespace swapline::detail {

enum class VectorTarget { baseline, avx2, avx512 };

template <class Function>
using PerTarget = std::array<Function*, 3>;

#ifdef __x86_64__
#define SWAPLINE_FOR_TARGET(features) [[gnu::flatten, gnu::target(features)]]
#else
#define SWAPLINE_FOR_TARGET(features) [[gnu::flatten]]
#endif

template <auto body>
struct Compiled;

template <class Result, class... Args, Result (*body)(Args...)>
struct Compiled<body> {
  [[gnu::flatten]] static Result baseline(Args... args) { return body(args...); }
  SWAPLINE_FOR_TARGET("avx2") static Result avx2(Args... args) { return body(args...); }
  SWAPLINE_FOR_TARGET("avx512f,avx512bw,avx512dq,avx512vl")
  static Result avx512(Args... args) { return body(args...); }

  static constexpr PerTarget<Result(Args...)> all = {baseline, avx2, avx512};
};

#undef SWAPLINE_FOR_TARGET

}  // namespace swapline::detail
