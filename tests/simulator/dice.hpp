#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>

namespace swapline::simulator {

/// The same draws for a seed with any standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : random_(seed) {}

  std::uint64_t seed() { return random_(); }
  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  std::uint64_t between(std::uint64_t least, std::uint64_t most) {
    return least + below(most - least + 1);
  }
  /// Never, for 0.
  bool one_in(std::uint64_t chances) { return chances > 0 && below(chances) == 0; }
  bool percent(std::uint64_t chance) { return below(100) < chance; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace swapline::simulator
