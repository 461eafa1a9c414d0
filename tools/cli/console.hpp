#pragma once

#include <chrono>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace swapline::cli {

using Json = nlohmann::ordered_json;

/// One line. Bytes that are not UTF-8 become U+FFFD.
void print_json(const Json& value);

/// `text` as a JSON string, likewise.
void append_json_text(std::string& out, std::string_view text);
/// JSON has no numbers that are not finite, so those are "nan", "inf" and "-inf".
Json json_number(double value);

/// Throws if standard output does not take it.
void print(std::string_view text);

enum class Style { plain, heading, good, warning, bad };

/// In colour, if standard output is a terminal and NO_COLOR is not set.
std::string styled(std::string_view text, Style style);

/// "1 ID", "2 IDs".
std::string counted(std::uint64_t count, std::string_view noun);

/// A user's text as it is if that is safe and unambiguous on a terminal, and otherwise quoted.
std::string printable(std::string_view text);

/// Columns as wide as their contents. `alignment` has an l or an r for each.
class Table {
 public:
  explicit Table(std::string alignment)
      : alignment_(std::move(alignment)), widths_(alignment_.size()) {}

  void add(const std::vector<std::string>& row, Style style = Style::plain);
  void print() const;

 private:
  struct Cell {
    std::uint32_t size;
    std::uint32_t width;
  };

  std::string alignment_;
  std::vector<std::size_t> widths_;
  std::string text_;  // Of all cells, end to end.
  std::vector<Cell> cells_;
  std::vector<Style> styles_;
};

/// A bar on standard error, if that is a terminal. It is erased on destruction.
class ProgressBar {
 public:
  explicit ProgressBar(double total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  /// Shows `label` for the next `amount` of work.
  void begin(std::string_view label, double amount);
  /// `share` is from 0 to 1.
  void show(std::string_view label, double share) const;

 private:
  bool visible_;
  double total_;
  double done_ = 0;
};

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace swapline::cli
