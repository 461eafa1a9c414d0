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

/// A user's text as it is if that is safe and unambiguous on a terminal, and otherwise quoted.
std::string printable(std::string_view text);

/// Columns as wide as their contents. `alignment` has an l or an r for each.
class Table {
 public:
  explicit Table(std::string alignment) : alignment_(std::move(alignment)) {}

  void add(std::vector<std::string> row) { rows_.push_back(std::move(row)); }
  void print() const;

 private:
  std::string alignment_;
  std::vector<std::vector<std::string>> rows_;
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
