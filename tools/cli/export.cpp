#include <fmt/format.h>

#include "aio/fail.hpp"
#include "tools/cli/interrupts.hpp"
#include "tools/cli/store_command.hpp"

namespace swapline::cli {

Exit export_store(const ExportOptions& options) {
  inspect::ExportOptions chosen{.wanted = filter_of(options.filters), .state = options.state};
  if (!options.dtype.empty()) chosen.dtype = dtype_named(options.dtype);
  if (options.shard_size) {
    if (options.out.native().ends_with(".safetensors"))
      fail(ErrorCode::invalid_argument, "shards need a folder to go into, not a .safetensors file");
    chosen.shard_size = *options.shard_size;
  }
  Work work(options, "exporting");
  defer_interrupts();
  const inspect::Exported done =
      inspect::export_store(target_of(options.store), options.out, chosen, work.settings);
  work.pause();
  if (options.json) {
    print_json({{"path", options.out.native()},
                {"step", done.step},
                {"tensors", done.tensors},
                {"bytes", done.bytes},
                {"slices", done.slices}});
    return Exit::fine;
  }
  print(fmt::format("Wrote {} of step {}, {} in all, to {}.\n", counted(done.tensors, "tensor"),
                    done.step, format_size(done.bytes), printable(options.out.native())));
  if (done.slices > 0) {
    print(styled(fmt::format("This store has only a slice of {}; name the job's folder for wholes.",
                             counted(done.slices, "parameter")),
                 Style::warning) +
          "\n");
  }
  return Exit::fine;
}

}  // namespace swapline::cli
