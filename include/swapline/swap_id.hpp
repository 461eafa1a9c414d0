#pragma once

#include <cstddef>
#include <string>
#include <utility>

namespace swapline {

/// What data is swapped under. It is the same in every run, and is never an address.
///
/// An ID is any text of 1 to 1024 bytes, compared byte for byte. It never becomes part of a path.
class SwapId {
 public:
  static constexpr std::size_t longest = 1024;

  // NOLINTBEGIN(google-explicit-constructor): a name is an ID.
  SwapId(std::string text);
  SwapId(const char* text) : SwapId(std::string(text != nullptr ? text : "")) {}
  // NOLINTEND(google-explicit-constructor)

  const std::string& text() const { return text_; }
  bool operator==(const SwapId&) const = default;

 private:
  std::string text_;
};

}  // namespace swapline
