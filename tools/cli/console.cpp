#include "tools/cli/console.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "swapline/error.hpp"

namespace swapline::cli {
namespace {

/// Nearly all text needs neither escaping nor measuring, which would take most of a listing's time.
bool is_plain(std::string_view text) {
  return std::ranges::all_of(
      text, [](char one) { return one >= ' ' && one <= '~' && one != '"' && one != '\\'; });
}

bool wants_colour() {
  // NOLINTBEGIN(concurrency-mt-unsafe): nothing changes the environment.
  const char* const refusal = std::getenv("NO_COLOR");
  const char* const terminal = std::getenv("TERM");
  // NOLINTEND(concurrency-mt-unsafe)
  return ::isatty(STDOUT_FILENO) != 0 && (refusal == nullptr || *refusal == '\0') &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

std::size_t width_of(std::string_view cell) {
  if (is_plain(cell)) return cell.size();
  // fmt pads by display width, so what it leaves unpadded is that width.
  const std::size_t ample = 2 * cell.size();
  return ample - (fmt::formatted_size("{:<{}}", cell, ample) - cell.size());
}

}  // namespace

void print_json(const Json& value) {
  fmt::print("{}\n", value.dump(-1, ' ', false, Json::error_handler_t::replace));
  std::fflush(stdout);
}

void append_json_text(std::string& out, std::string_view text) {
  if (is_plain(text)) {
    out.append(1, '"').append(text).append(1, '"');
  } else {
    out += Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
  }
}

Json json_number(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : fmt::to_string(value);
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size())
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
}

std::string styled(std::string_view text, Style style) {
  static const bool in_colour = wants_colour();
  static constexpr std::array<std::string_view, 5> codes = {"", "1", "32", "33", "31"};
  if (!in_colour || style == Style::plain) return std::string(text);
  return fmt::format("\x1b[{}m{}\x1b[0m", codes.at(static_cast<std::size_t>(style)), text);
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string printable(std::string_view text) {
  const bool plain = !text.starts_with(' ') && !text.ends_with(' ') &&
                     (is_plain(text) || in_quotes(text).size() == text.size() + 2);
  return plain ? std::string(text) : in_quotes(text);
}

void Table::add(const std::vector<std::string>& row, Style style) {
  constexpr std::size_t widest = 72;  // One long cell does not push all rows apart.
  for (std::size_t column = 0; column < widths_.size(); ++column) {
    const std::string_view cell = column < row.size() ? row[column] : std::string_view();
    const std::size_t width = width_of(cell);
    widths_[column] = std::clamp(width, widths_[column], widest);
    cells_.push_back({static_cast<std::uint32_t>(cell.size()), static_cast<std::uint32_t>(width)});
    text_ += cell;
  }
  styles_.push_back(style);
}

void Table::print() const {
  auto cell = cells_.begin();
  std::size_t start = 0;
  std::string line;
  for (const Style style : styles_) {
    line.clear();
    for (std::size_t column = 0; column < widths_.size(); ++column, start += cell++->size) {
      const std::size_t gap = widths_[column] - std::min<std::size_t>(widths_[column], cell->width);
      const std::size_t before = alignment_[column] == 'r' ? gap : 0;
      line.append(before, ' ').append(text_, start, cell->size).append(gap - before + 2, ' ');
    }
    line.resize(line.find_last_not_of(' ') + 1);
    if (style != Style::plain) line = styled(line, style);
    cli::print(line += '\n');
  }
}

ProgressBar::ProgressBar(double total) : visible_(::isatty(STDERR_FILENO) != 0), total_(total) {}

ProgressBar::~ProgressBar() {
  if (visible_) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::begin(std::string_view label, double amount) {
  show(label, std::min(done_ / total_, 1.0));
  done_ += amount;
}

void ProgressBar::show(std::string_view label, double share) const {
  constexpr std::size_t width = 30;
  if (!visible_) return;
  fmt::print(stderr, "\r\x1b[K[{:.<{}}] {:3.0f}%  {}",
             std::string(static_cast<std::size_t>(share * width), '#'), width, share * 100, label);
}

}  // namespace swapline::cli
