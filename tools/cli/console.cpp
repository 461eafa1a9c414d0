#include "tools/cli/console.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "swapline/error.hpp"

namespace swapline::cli {
namespace {

std::size_t width_of(std::string_view cell) {
  // fmt pads by display width, so what it leaves unpadded is that width.
  const std::size_t ample = 2 * cell.size();
  return ample - (fmt::formatted_size("{:<{}}", cell, ample) - cell.size());
}

}  // namespace

void print_json(const Json& value) {
  fmt::print("{}\n", value.dump(-1, ' ', false, Json::error_handler_t::replace));
  std::fflush(stdout);
}

std::string printable(std::string_view text) {
  std::string quoted = in_quotes(text);
  const bool plain =
      quoted.size() == text.size() + 2 && !text.starts_with(' ') && !text.ends_with(' ');
  return plain ? std::string(text) : quoted;
}

void Table::print() const {
  constexpr std::size_t widest = 72;  // One long cell does not push all rows apart.
  std::vector<std::size_t> widths(alignment_.size());
  for (const auto& row : rows_) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::clamp(width_of(row[column]), widths[column], widest);
    }
  }
  for (const auto& row : rows_) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line += alignment_[column] == 'r' ? fmt::format("{:>{}}  ", row[column], widths[column])
                                        : fmt::format("{:<{}}  ", row[column], widths[column]);
    }
    fmt::print("{}\n", line.substr(0, line.find_last_not_of(' ') + 1));
  }
}

ProgressBar::ProgressBar(double total) : visible_(::isatty(STDERR_FILENO) != 0), total_(total) {}

ProgressBar::~ProgressBar() {
  if (visible_) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::begin(std::string_view label, double amount) {
  constexpr std::size_t width = 30;
  const double share = std::min(done_ / total_, 1.0);
  done_ += amount;
  if (!visible_) return;
  fmt::print(stderr, "\r\x1b[K[{:.<{}}] {:3.0f}%  {}",
             std::string(static_cast<std::size_t>(share * width), '#'), width, share * 100, label);
}

}  // namespace swapline::cli
