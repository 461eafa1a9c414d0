#include "tools/cli/listing.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace swapline::cli {
namespace {

/// The bytes of a tensor, or of a parameter's state without its log.
std::uint64_t size_of(const SwapInfo& info) {
  return info.kind == SwapKind::tensor ? bytes_of(info.dtype, info.count) : info.state_bytes;
}

bool is_slice(const SwapInfo& info) { return info.count != count_of(info.shape); }

std::uint64_t free_bytes_at(const std::filesystem::path& directory) {
  return std::filesystem::space(directory).available;
}

std::string joined(std::vector<std::string> texts) {
  std::ranges::transform(texts, texts.begin(), printable);
  return fmt::format("{}", fmt::join(texts, ", "));
}

void append_texts(std::string& out, std::string_view key, const std::vector<std::string>& texts) {
  out.append(",\"").append(key).append("\":[");
  for (const std::string& text : texts) {
    if (&text != texts.data()) out += ',';
    append_json_text(out, text);
  }
  out += ']';
}

void append_number(std::string& out, std::string_view key, std::uint64_t number) {
  const fmt::format_int digits(number);
  out.append(",\"").append(key).append("\":").append(digits.data(), digits.size());
}

std::string note_on(const SwapInfo& info) {
  std::vector<std::string> notes;
  if (info.kind == SwapKind::member) notes.push_back(fmt::format("at {}", info.offset));
  if (is_slice(info))
    notes.push_back(fmt::format("slice {}:{}", info.first, info.first + info.count));
  if (info.kind != SwapKind::tensor && info.dtype == DType::f8_e4m3)
    notes.push_back(fmt::format("scale {}", info.scale));
  if (info.compact) notes.emplace_back("compact");
  if (!info.aliases.empty()) notes.push_back("tied to " + joined(info.aliases));
  return notes.empty() ? "" : fmt::to_string(fmt::join(notes, ", "));
}

}  // namespace

void print_summary(const std::optional<StoreSummary>& summary) {
  Table table("ll");
  if (!summary) {
    table.add({"format", "DeepSpeed's raw files: no shapes, no checksums, and padding at the end"});
    return table.print();
  }
  const CheckpointInfo& manifest = summary->manifest;
  table.add({"step", fmt::format("{}, from {} {}{} of {}", manifest.step,
                                 summary->is_checkpoint ? "checkpoint" : "unsynced manifest",
                                 manifest.number,
                                 manifest.name.empty() ? "" : " (" + printable(manifest.name) + ")",
                                 time_of(manifest))});
  if (!summary->rules.empty()) table.add({"rules", joined(summary->rules)});
  table.add({"ranks", std::to_string(summary->ranks)});
  for (const DriveSummary& drive : summary->drives) {
    table.add({"drive", fmt::format("{}: {} used of {}; {} free on its file system",
                                    printable(drive.directory.native()),
                                    format_size(drive.used_bytes), format_size(drive.file_bytes),
                                    format_size(free_bytes_at(drive.directory)))});
  }
  table.add({"written", format_size(summary->lifetime_bytes_written) + " in the store's lifetime"});
  if (summary->has_writer) table.add({"writer", "running; it may hold newer state in memory"});
  if (summary->stale_tiles > 0) {
    table.add(
        {"cache", fmt::format("{} of {} tiles were in the writer's cache, and are older on disk",
                              summary->stale_tiles, summary->tiles)},
        Style::warning);
  }
  table.print();
}

Json json_of(const std::optional<StoreSummary>& summary) {
  if (!summary) return {{"format", "deepspeed"}};
  Json drives = Json::array();
  for (const DriveSummary& drive : summary->drives) {
    drives.push_back({{"directory", drive.directory.native()},
                      {"file_bytes", drive.file_bytes},
                      {"used_bytes", drive.used_bytes},
                      {"free_bytes", free_bytes_at(drive.directory)}});
  }
  return {{"format", "swapline"},
          {"format_version", summary->format_version},
          {"step", summary->manifest.step},
          {"manifest", summary->manifest.number},
          {"name", summary->manifest.name},
          {"unix_seconds", summary->manifest.unix_seconds},
          {"is_checkpoint", summary->is_checkpoint},
          {"has_writer", summary->has_writer},
          {"rules", summary->rules},
          {"ranks", summary->ranks},
          {"tiles", summary->tiles},
          {"stale_tiles", summary->stale_tiles},
          {"extra_bytes", summary->extra_bytes},
          {"lifetime_bytes_written", summary->lifetime_bytes_written},
          {"drives", drives}};
}

Table id_table() {
  Table table("lllrrl");
  table.add({"ID", "kind", "type and shape", "size", "steps"}, Style::heading);
  return table;
}

void add_rows(Table& table, const SwapInfo& info) {
  const auto add = [&](const SwapInfo& one, std::string id) {
    table.add({std::move(id), std::string(name_of(one.kind)), describe(one.dtype, one.shape),
               format_size(size_of(one)),
               one.kind == SwapKind::tensor ? "" : std::to_string(one.steps), note_on(one)});
  };
  add(info, printable(info.id));
  for (const SwapInfo& member : info.members) add(member, "  " + printable(member.id));
}

void append_json(std::string& out, const SwapInfo& info) {
  append_json_text(out += R"({"id":)", info.id);
  out.append(R"(,"kind":")").append(name_of(info.kind));
  out.append(R"(","dtype":")").append(name_of(info.dtype)).append(R"(","shape":[)");
  for (const std::uint64_t& extent : info.shape) {
    if (&extent != info.shape.data()) out += ',';
    out += fmt::format_int(extent).c_str();
  }
  append_number(out += ']', "bytes", size_of(info));
  if (info.kind != SwapKind::tensor) {
    append_number(out, "group", info.group);
    append_number(out, "steps", info.steps);
    append_texts(out, "fields", info.fields);
    if (info.dtype == DType::f8_e4m3) out += R"(,"scale":)" + Json(info.scale).dump();
  }
  if (info.compact) out += R"(,"compact":true)";
  if (!info.aliases.empty()) append_texts(out, "aliases", info.aliases);
  if (info.kind == SwapKind::member) append_number(out, "offset", info.offset);
  if (info.kind == SwapKind::member || is_slice(info)) {
    append_number(out, "first", info.first);
    append_number(out, "count", info.count);
  }
  for (const SwapInfo& member : info.members)
    append_json(out += &member == info.members.data() ? R"(,"members":[)" : ",", member);
  out += info.members.empty() ? "}" : "]}";
}

}  // namespace swapline::cli
