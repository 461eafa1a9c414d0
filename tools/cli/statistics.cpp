#include "tools/cli/statistics.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

namespace swapline::cli {
namespace {

using inspect::Statistics;

std::string brief(double value) { return std::isnan(value) ? "-" : fmt::format("{:.4g}", value); }

}  // namespace

Json json_of(const Statistics& statistics) {
  Json json = {{"id", statistics.id}, {"field", statistics.field}};
  if (!statistics.unread.empty()) {
    json["unread"] = statistics.unread;
    return json;
  }
  if (!statistics.outdated.empty()) json["outdated"] = statistics.outdated;
  json["count"] = statistics.count;
  json["min"] = json_number(statistics.min);
  json["max"] = json_number(statistics.max);
  json["mean"] = json_number(statistics.mean);
  json["norm"] = json_number(statistics.norm);
  json["zeros"] = statistics.zeros;
  json["nans"] = statistics.nans;
  json["infinities"] = statistics.infinities;
  if (statistics.first_non_finite) json["first_non_finite"] = *statistics.first_non_finite;
  if (!statistics.histogram.empty()) json["histogram"] = statistics.histogram;
  return json;
}

void print_statistics(std::span<const Statistics> all, bool with_ids) {
  Table table(with_ids ? "llrrrrrrrl" : "lrrrrrrrl");
  const auto add = [&](std::string id, std::vector<std::string> row, Style style) {
    if (with_ids) row.insert(row.begin(), std::move(id));
    table.add(row, style);
  };
  add("ID", {"field", "min", "max", "mean", "norm", "zeros", "NaN", "inf"}, Style::heading);
  for (const Statistics& one : all) {
    if (!one.unread.empty()) {
      add(printable(one.id), {printable(one.field), "", "", "", "", "", "", "", "not read"},
          Style::warning);
      continue;
    }
    std::vector<std::string> notes;
    if (one.first_non_finite) notes.push_back(fmt::format("first at {}", *one.first_non_finite));
    if (!one.outdated.empty()) notes.emplace_back("may be older");
    add(printable(one.id),
        {printable(one.field), brief(one.min), brief(one.max), brief(one.mean), brief(one.norm),
         std::to_string(one.zeros), std::to_string(one.nans), std::to_string(one.infinities),
         fmt::to_string(fmt::join(notes, ", "))},
        one.first_non_finite ? Style::bad : Style::plain);
  }
  table.print();
}

void print_caveats(std::span<const Statistics> all) {
  std::map<std::string, std::uint64_t> counts;
  for (const Statistics& one : all) {
    if (!one.unread.empty()) {
      ++counts["not read: " + one.unread];
    } else if (!one.outdated.empty()) {
      ++counts["may be of an earlier step: " + one.outdated];
    }
  }
  for (const auto& [caveat, count] : counts)
    print(styled(counted(count, "field") + " " + caveat, Style::warning) + "\n");
}

void print_histogram(const Statistics& statistics) {
  constexpr std::uint64_t longest_bar = 48;
  const std::vector<std::uint64_t>& bins = statistics.histogram;
  if (bins.size() < 2) return;
  const std::uint64_t fullest = std::ranges::max(bins);
  const auto edge = [&](std::size_t index) {
    return brief(std::lerp(statistics.min, statistics.max,
                           static_cast<double>(index) / static_cast<double>(bins.size())));
  };
  print(fmt::format("\n{}\n", styled(printable(statistics.field), Style::heading)));
  Table table("rlrrl");
  for (std::size_t index = 0; index < bins.size(); ++index) {
    // Rounded up, so that a lone outlier shows.
    const std::uint64_t length = (bins[index] * longest_bar + fullest - 1) / fullest;
    table.add({"  " + edge(index), "to", edge(index + 1), std::to_string(bins[index]),
               std::string(length, '#')});
  }
  table.print();
}

}  // namespace swapline::cli
