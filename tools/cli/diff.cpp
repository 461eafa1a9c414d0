#include <fmt/format.h>

#include "aio/fail.hpp"
#include "tools/cli/store_command.hpp"

namespace swapline::cli {
namespace {

using inspect::Difference;

Json differences_json(const std::vector<Difference>& differences) {
  Json all = Json::array();
  for (const Difference& one : differences) {
    Json& json = all.emplace_back(Json{{"id", one.id}, {"field", one.field}});
    if (!one.mismatch.empty()) {
      json["reason"] = one.mismatch;
      continue;
    }
    json.update({{"count", one.count},
                 {"differing", one.differing},
                 {"first", one.first},
                 {"largest", json_number(one.largest)},
                 {"relative", json_number(one.relative)}});
  }
  return all;
}

void print_comparison(const inspect::Comparison& comparison) {
  Table table("lll");
  table.add({"ID", "field", "difference"}, Style::heading);
  for (const Difference& one : comparison.differences) {
    table.add({one.id.empty() ? "(store)" : printable(one.id), printable(one.field),
               one.mismatch.empty()
                   ? fmt::format("{} of {}, first at {}; largest {:.3g}, relative norm {:.3g}",
                                 one.differing, counted(one.count, "value"), one.first, one.largest,
                                 one.relative)
                   : one.mismatch});
  }
  for (const Difference& one : comparison.uncompared) {
    table.add({printable(one.id), printable(one.field), "not compared: " + one.mismatch},
              Style::warning);
  }
  const bool is_same = comparison.differences.empty() && comparison.uncompared.empty();
  if (!is_same) table.print();
  std::string verdict =
      fmt::format("{} in {}", counted(comparison.differences.size(), "difference"),
                  counted(comparison.fields, "field"));
  if (!comparison.uncompared.empty())
    verdict += fmt::format("; {} more could not be compared", comparison.uncompared.size());
  print(styled(verdict + ".", is_same ? Style::good : Style::bad) + "\n");
}

}  // namespace

Exit diff(const DiffOptions& options) {
  StoreArguments second = options.second;
  second.raw_type = options.store.raw_type;
  if (second.path.empty()) {
    if (!options.store.checkpoint && !second.checkpoint)
      fail(ErrorCode::invalid_argument, "name a second store, or a checkpoint with --from or --to");
    second.path = options.store.path;
    second.other_drives = options.store.other_drives;
  }
  Work work(options, "comparing");
  const inspect::Comparison comparison = inspect::compare(
      target_of(options.store), target_of(second),
      {filter_of(options.filters), options.fields, options.tolerance}, work.settings);
  work.pause();
  if (options.json) {
    print_json({{"fields_compared", comparison.fields},
                {"differences", differences_json(comparison.differences)},
                {"uncompared", differences_json(comparison.uncompared)}});
  } else {
    print_comparison(comparison);
  }
  if (!comparison.differences.empty()) return Exit::found;
  return comparison.uncompared.empty() ? Exit::fine : Exit::could_not_run;
}

}  // namespace swapline::cli
