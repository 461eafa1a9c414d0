#include "swapline/units.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <optional>
#include <span>

#include "aio/fail.hpp"

namespace swapline {
namespace {

struct Unit {
  std::string_view suffix;
  double factor;
};

constexpr std::array<Unit, 10> size_units = {{{"", 1},
                                              {"b", 1},
                                              {"kb", 1e3},
                                              {"mb", 1e6},
                                              {"gb", 1e9},
                                              {"tb", 1e12},
                                              {"kib", 0x1p10},
                                              {"mib", 0x1p20},
                                              {"gib", 0x1p30},
                                              {"tib", 0x1p40}}};
constexpr std::array<Unit, 6> count_units = {
    {{"", 1}, {"k", 1e3}, {"m", 1e6}, {"b", 1e9}, {"g", 1e9}, {"t", 1e12}}};

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::optional<std::uint64_t> parse(std::string_view text, std::span<const Unit> units) {
  std::string plain(trimmed(text));
  std::erase(plain, '_');
  std::ranges::transform(plain, plain.begin(), [](unsigned char c) { return std::tolower(c); });

  double number = 0;
  const auto [rest, status] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  const std::string_view suffix = trimmed(std::string_view(plain).substr(rest - plain.data()));
  const auto unit = std::ranges::find(units, suffix, &Unit::suffix);
  if (status != std::errc{} || unit == units.end()) return std::nullopt;

  const double value = number * unit->factor;
  const bool fraction_of_one = unit->factor == 1 && value != std::floor(value);
  if (!(value >= 0 && value <= 0x1p53) || fraction_of_one) return std::nullopt;
  return std::llround(value);
}

std::string format(std::uint64_t amount, double base, std::span<const std::string_view> suffixes) {
  auto value = static_cast<double>(amount);
  std::size_t power = 0;
  for (; value >= base && power + 1 < suffixes.size(); ++power) value /= base;
  return fmt::format("{:.{}f}{}", value, value == std::floor(value) ? 0 : 1, suffixes[power]);
}

}  // namespace

std::uint64_t parse_size(std::string_view text) {
  if (const auto bytes = parse(text, size_units)) return *bytes;
  fail(ErrorCode::invalid_argument,
       "{} is not a size: write whole bytes, or a number with KiB, MiB, GiB or TiB (powers of "
       "1024) or kB, MB, GB or TB (powers of 1000), such as 1.5GiB",
       in_quotes(text));
}

std::uint64_t parse_count(std::string_view text) {
  if (const auto count = parse(text, count_units)) return *count;
  fail(ErrorCode::invalid_argument,
       "{} is not a count: write a whole number without commas, or a form such as 200M, 1.3B or "
       "2e8",
       in_quotes(text));
}

std::string format_size(std::uint64_t bytes) {
  static constexpr std::array<std::string_view, 6> suffixes = {" B",   " KiB", " MiB",
                                                               " GiB", " TiB", " PiB"};
  return format(bytes, 1024, suffixes);
}

std::string format_count(std::uint64_t count) {
  static constexpr std::array<std::string_view, 5> suffixes = {"", "K", "M", "B", "T"};
  return format(count, 1000, suffixes);
}

}  // namespace swapline
