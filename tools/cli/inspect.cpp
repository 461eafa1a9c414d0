#include <fmt/chrono.h>
#include <fmt/format.h>

#include <algorithm>

#include "swapline/reader.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/console.hpp"

namespace swapline::cli {
namespace {

/// The bytes of a tensor, or of a parameter's state without its log.
std::uint64_t size_of(const SwapInfo& info) {
  return info.kind == SwapKind::tensor ? bytes_of(info.dtype, info.count) : info.state_bytes;
}

Json json_of(const SwapInfo& info) {
  Json json = {{"id", info.id},
               {"kind", name_of(info.kind)},
               {"dtype", name_of(info.dtype)},
               {"shape", info.shape},
               {"bytes", size_of(info)}};
  if (info.kind == SwapKind::tensor) return json;
  json["group"] = info.group;
  json["steps"] = info.steps;
  json["fields"] = info.fields;
  if (info.dtype == DType::f8_e4m3) json["scale"] = info.scale;
  if (!info.aliases.empty()) json["aliases"] = info.aliases;
  if (info.kind == SwapKind::member)
    json.update({{"offset", info.offset}, {"first", info.first}, {"count", info.count}});
  for (const SwapInfo& member : info.members) json["members"].push_back(json_of(member));
  return json;
}

Json json_of(const StoreSummary& summary) {
  Json drives = Json::array();
  for (const DriveSummary& drive : summary.drives) {
    drives.push_back({{"directory", drive.directory.native()},
                      {"file_bytes", drive.file_bytes},
                      {"used_bytes", drive.used_bytes}});
  }
  return {{"format_version", summary.format_version},
          {"step", summary.manifest.step},
          {"manifest", summary.manifest.number},
          {"name", summary.manifest.name},
          {"unix_seconds", summary.manifest.unix_seconds},
          {"is_checkpoint", summary.is_checkpoint},
          {"has_writer", summary.has_writer},
          {"rules", summary.rules},
          {"tiles", summary.tiles},
          {"stale_tiles", summary.stale_tiles},
          {"extra_bytes", summary.extra_bytes},
          {"lifetime_bytes_written", summary.lifetime_bytes_written},
          {"drives", drives}};
}

std::string joined(std::vector<std::string> texts) {
  std::ranges::transform(texts, texts.begin(), printable);
  return fmt::format("{}", fmt::join(texts, ", "));
}

void print_summary(const StoreSummary& summary) {
  const CheckpointInfo& manifest = summary.manifest;
  Table table("ll");
  table.add({"step", fmt::format("{}, from {} {}{} of {:%F %T} UTC", manifest.step,
                                 summary.is_checkpoint ? "checkpoint" : "unsynced manifest",
                                 manifest.number,
                                 manifest.name.empty() ? "" : " (" + printable(manifest.name) + ")",
                                 fmt::gmtime(manifest.unix_seconds))});
  if (!summary.rules.empty()) table.add({"rules", joined(summary.rules)});
  for (const DriveSummary& drive : summary.drives) {
    table.add({"drive", fmt::format("{}: {} used of {}", printable(drive.directory.native()),
                                    format_size(drive.used_bytes), format_size(drive.file_bytes))});
  }
  table.add({"written", format_size(summary.lifetime_bytes_written) + " in the store's lifetime"});
  if (summary.has_writer) table.add({"writer", "running; it may hold newer state in memory"});
  if (summary.stale_tiles > 0) {
    table.add(
        {"cache", fmt::format("{} of {} tiles were in the writer's cache, and are older on disk",
                              summary.stale_tiles, summary.tiles)});
  }
  table.print();
}

void add_rows(Table& table, const SwapInfo& info, std::string_view indent) {
  std::string note = info.aliases.empty() ? "" : "tied to " + joined(info.aliases);
  if (info.kind == SwapKind::member) note = fmt::format("at {} {}", info.offset, note);
  table.add({std::string(indent) + printable(info.id), std::string(name_of(info.kind)),
             describe(info.dtype, info.shape), format_size(size_of(info)),
             info.kind == SwapKind::tensor ? "" : std::to_string(info.steps), note});
  for (const SwapInfo& member : info.members) add_rows(table, member, "  ");
}

}  // namespace

void inspect(const InspectOptions& options) {
  Paths paths = options.other_drives;
  paths.insert(paths.begin(), options.store);
  const StoreReader reader(paths);
  const std::vector<SwapInfo> entries =
      options.id ? std::vector{reader.info(*options.id)} : reader.list();

  if (options.json) {
    if (options.id) return print_json(json_of(entries.front()));
    Json json = json_of(reader.summary());
    Json& ids = json["ids"] = Json::array();
    for (const SwapInfo& entry : entries) ids.push_back(json_of(entry));
    return print_json(json);
  }
  print_summary(reader.summary());
  if (entries.empty()) return;
  fmt::print("\n");
  Table table("lllrrl");
  table.add({"ID", "kind", "type and shape", "size", "steps"});
  for (const SwapInfo& entry : entries) add_rows(table, entry, "");
  table.print();
  if (options.id && !entries.front().fields.empty())
    fmt::print("\nstate fields: {}\n", joined(entries.front().fields));
}

}  // namespace swapline::cli
