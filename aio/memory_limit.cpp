#include "aio/memory_limit.hpp"

#include <sys/sysinfo.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "aio/fail.hpp"
#include "swapline/units.hpp"

namespace swapline::aio {
namespace {

namespace fs = std::filesystem;

/// A limit on any ancestor holds too. A container may see its own group as the `root`.
void check_group(std::uint64_t budget, const fs::path& root, fs::path group, const char* name) {
  if (group.native().starts_with("/..")) return;  // It lies outside of what is mounted.
  for (group = group.relative_path();; group = group.parent_path()) {
    const fs::path file = root / group / name;
    if (std::uint64_t limit = 0; std::ifstream(file) >> limit && budget >= limit) {
      fail(ErrorCode::invalid_argument,
           "a memory budget of {} does not fit into the {} that {} allows this process",
           format_size(budget), format_size(limit), in_quotes(file.native()));
    }
    if (group.empty()) return;
  }
}

}  // namespace

void require_room_for_budget(std::uint64_t budget) {
  struct sysinfo machine{};
  if (::sysinfo(&machine) == 0 && budget > machine.totalram * machine.mem_unit) {
    fail(ErrorCode::invalid_argument, "a memory budget of {} is more than this machine's {}",
         format_size(budget), format_size(machine.totalram * machine.mem_unit));
  }
  std::ifstream memberships("/proc/self/cgroup");
  std::string number;
  std::string controller;
  std::string group;
  while (getline(getline(getline(memberships, number, ':'), controller, ':'), group)) {
    if (controller.empty()) check_group(budget, "/sys/fs/cgroup", group, "memory.max");
    if (controller == "memory")
      check_group(budget, "/sys/fs/cgroup/memory", group, "memory.limit_in_bytes");
  }
}

}  // namespace swapline::aio
