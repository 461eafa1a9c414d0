#include <linux/magic.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cerrno>
#include <numeric>

#include "aio/engine.hpp"
#include "aio/fail.hpp"
#include "swapline/optimizer.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/console.hpp"

namespace swapline::cli {
namespace {

Capability examine_file_system(const std::filesystem::path& directory) {
  struct statfs facts{};
  if (::statfs(directory.c_str(), &facts) != 0) throw system_error(errno, "examine", directory);
  const std::string room = format_size(facts.f_bavail * facts.f_bsize) + " free";
  const std::string remedy = "use a directory on a local NVMe drive";
  if (facts.f_type == TMPFS_MAGIC || facts.f_type == RAMFS_MAGIC) {
    return {"local drive", false,
            "this directory is in RAM, so swapping to it saves no memory; " + room, remedy};
  }
  if (facts.f_type == NFS_SUPER_MAGIC || facts.f_type == FUSE_SUPER_MAGIC) {
    return {"local drive", false,
            "this is a network or FUSE file system, which is usually slow; " + room, remedy};
  }
  return {"local drive", true, room};
}

Capability try_round_trip(Tensors& tensors) {
  std::vector<float> written(300'001);
  std::iota(written.begin(), written.end(), 0.0F);
  std::vector<float> read(written.size());
  tensors.put("probe", view_of(written)).wait();
  tensors.get("probe", view_of(read)).wait();
  if (read != written)
    fail(ErrorCode::corrupt, "a test tensor came back different from what was written");
  return {"round trip", true, "a test tensor was written and read back"};
}

}  // namespace

void doctor(const DoctorOptions& options) {
  const Capability file_system = examine_file_system(options.directory);
  IoReport report;
  {
    OptimizerSwapper swapper({.paths = {options.directory}, .memory = options.memory}, AdamW{});
    report = swapper.report();
    report.capabilities.push_back(file_system);
    report.capabilities.push_back(try_round_trip(swapper.tensors()));
  }
  report.capabilities.push_back(aio::Engine(options.memory, 0, {}).devices.probe());

  if (options.json) {
    Json checks = Json::array();
    for (const auto& [name, in_use, detail, remedy] : report.capabilities) {
      checks.push_back(
          {{"name", name}, {"in_use", in_use}, {"detail", detail}, {"remedy", remedy}});
    }
    return print_json({{"directory", options.directory.native()},
                       {"backend", report.backend},
                       {"checks", checks}});
  }
  Table table("lll");
  for (const auto& [name, in_use, detail, remedy] : report.capabilities) {
    table.add({name, in_use ? "yes" : "no", detail});
    if (!remedy.empty()) table.add({"", "fix:", remedy});
  }
  table.print();
}

}  // namespace swapline::cli
