// The commands that look at checkpoints as wholes: checkpoints and verify.

#include <fmt/format.h>

#include "tools/cli/interrupts.hpp"
#include "tools/cli/store_command.hpp"

namespace swapline::cli {
namespace {

using inspect::CheckpointStatus;
using inspect::Health;

Json checkpoint_json(const CheckpointInfo& info) {
  return {{"number", info.number},
          {"name", info.name},
          {"step", info.step},
          {"unix_seconds", info.unix_seconds}};
}

Json status_json(const CheckpointStatus& status) {
  Json json = checkpoint_json(status.info);
  json.update({{"is_checkpoint", status.is_checkpoint},
               {"ranks", status.ranks},
               {"missing_ranks", status.missing_ranks},
               {"bytes", status.bytes},
               {"own_bytes", status.own_bytes},
               {"damage", status.info.damage}});
  return json;
}

Json health_json(const Health& health) {
  Json json = {
      {"has_writer", health.has_writer}, {"checkpoints", Json::array()}, {"damage", Json::array()}};
  for (const CheckpointStatus& status : health.checkpoints)
    json["checkpoints"].push_back(status_json(status));
  for (const inspect::Damage& one : health.damage) {
    json["damage"].push_back({{"id", one.id},
                              {"file", one.file},
                              {"problem", one.problem},
                              {"checkpoints", one.checkpoints}});
  }
  return json;
}

void add_row(Table& table, const CheckpointStatus& status, bool is_verified) {
  const CheckpointInfo& info = status.info;
  const std::string number = status.is_checkpoint ? std::to_string(info.number) : "live";
  if (info.unix_seconds == 0)
    return table.add({number, "", "", "", "", "", "", "unreadable"}, Style::bad);
  std::pair<std::string, Style> state = {is_verified ? "whole" : "", Style::plain};
  if (!status.missing_ranks.empty())
    state = {fmt::format("not on rank {}", fmt::join(status.missing_ranks, ", ")), Style::warning};
  if (!info.damage.empty()) state = {"damaged", Style::bad};
  table.add({number, printable(info.name), std::to_string(info.step), time_of(info),
             std::to_string(status.ranks), format_size(status.bytes), format_size(status.own_bytes),
             state.first},
            state.second);
}

void print_health(const Health& health, bool is_verified) {
  Table table("rlrlrrrl");
  table.add({"number", "name", "step", "time", "ranks", "size", "unshared"}, Style::heading);
  for (const CheckpointStatus& status : health.checkpoints) add_row(table, status, is_verified);
  if (!health.checkpoints.empty()) table.print();
  if (health.checkpoints.empty() && health.damage.empty()) print("There is no checkpoint.\n");
  if (health.damage.empty()) return;
  Table damage("lll");
  damage.add({"damaged", "in checkpoints", "problem"}, Style::heading);
  for (const inspect::Damage& one : health.damage) {
    damage.add({one.id.empty() ? "(file)" : printable(one.id),
                fmt::to_string(fmt::join(one.checkpoints, ", ")), one.problem});
  }
  if (!health.checkpoints.empty()) print("\n");
  damage.print();
}

void print_verdict(const Health& health, double seconds, bool saw_all) {
  const auto rate = static_cast<std::uint64_t>(static_cast<double>(health.bytes_checked) / seconds);
  const bool is_fine = health.damage.empty();
  const std::string verdict =
      fmt::format("Checked {} at {}/s: {}.", format_size(health.bytes_checked), format_size(rate),
                  is_fine ? "no damage" : "found damage");
  print(fmt::format("\n{}\n", styled(verdict, is_fine ? Style::good : Style::bad)));
  if (!saw_all) return;
  const std::optional<CheckpointInfo> whole = health.newest_whole();
  if (!whole) return print(is_fine ? "" : "No checkpoint is whole.\n");
  print(fmt::format("The newest whole one is {}.\n", describe(*whole)));
  if (!is_fine && whole->number != health.checkpoints.back().info.number) {
    print(fmt::format("To resume from it: swapline checkpoints STORE --roll-back number:{}\n",
                      whole->number));
  }
}

void report_deleted(const std::vector<CheckpointInfo>& deleted, bool as_json) {
  Json all = Json::array();
  for (const CheckpointInfo& info : deleted) all.push_back(checkpoint_json(info));
  if (as_json) return print_json({{"deleted", all}});
  for (const CheckpointInfo& info : deleted) print(fmt::format("Deleted {}.\n", describe(info)));
  if (deleted.empty()) print("That is the newest checkpoint already.\n");
}

void copy(const CheckpointsOptions& options) {
  Work work(options, "copying");
  defer_interrupts();
  const CheckpointStatus copied =
      inspect::copy_checkpoint(target_of(options.store), *options.copy_to, work.settings);
  work.pause();
  if (options.json)
    return print_json({{"path", options.copy_to->native()}, {"copied", status_json(copied)}});
  print(fmt::format("Copied {}, {} in all, to {}.\n", describe(copied.info),
                    format_size(copied.bytes), printable(options.copy_to->native())));
}

}  // namespace

Exit verify(const StoreCommand& options) {
  Work work(options, "verifying");
  const Stopwatch stopwatch;
  const Health health = inspect::verify(target_of(options.store), work.settings);
  const double seconds = stopwatch.seconds();
  work.pause();
  if (options.json) {
    Json json = health_json(health);
    const std::optional<CheckpointInfo> whole = health.newest_whole();
    json.update({{"newest_whole", whole ? checkpoint_json(*whole) : Json()},
                 {"bytes_checked", health.bytes_checked},
                 {"seconds", seconds}});
    print_json(json);
  } else {
    print_health(health, true);
    print_verdict(health, seconds, !options.store.checkpoint);
  }
  return health.damage.empty() ? Exit::fine : Exit::found;
}

Exit checkpoints(const CheckpointsOptions& options) {
  if (options.copy_to) {
    copy(options);
    return Exit::fine;
  }
  StoreArguments store = options.store;
  store.checkpoint = options.roll_back ? options.roll_back : options.remove;
  const inspect::Target target = target_of(store);
  if (!store.checkpoint) {
    const Health health = inspect::list_checkpoints(target);
    options.json ? print_json(health_json(health)) : print_health(health, false);
    return health.damage.empty() ? Exit::fine : Exit::found;
  }
  Work work(options, "verifying what stays");
  const std::vector<CheckpointInfo> deleted =
      options.roll_back ? inspect::roll_back_job(target, work.settings)
                        : std::vector{inspect::delete_checkpoint(target, work.settings)};
  work.pause();
  report_deleted(deleted, options.json);
  return Exit::fine;
}

}  // namespace swapline::cli
