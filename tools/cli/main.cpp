#include <CLI/CLI.hpp>
#include <cstdio>

#include "swapline/error.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/interrupts.hpp"

namespace swapline::cli {
namespace {

/// Lets a numeric option be written with a unit.
CLI::Validator in_units(std::uint64_t (*parse)(std::string_view)) {
  return {[parse](std::string& text) -> std::string {
            try {
              text = std::to_string(parse(text));
              return "";
            } catch (const Error& error) {
              return error.what();
            }
          },
          ""};
}

template <class Value>
CLI::Option* add_size(CLI::App& command, const char* name, Value& value, const char* help,
                      const char* shown_default) {
  return command.add_option(name, value, help)
      ->transform(in_units(parse_size))
      ->type_name("SIZE")
      ->default_str(shown_default);
}

CLI::Option* add_count(CLI::App& command, const char* name, std::uint64_t& value,
                       const char* help) {
  return command.add_option(name, value, help)
      ->transform(in_units(parse_count))
      ->type_name("COUNT")
      ->default_str(format_count(value));
}

CLI::Validator backend_names() { return CLI::IsMember({"auto", "io_uring", "libaio", "threads"}); }

void add_bench_step(CLI::App& bench, BenchStepOptions& options) {
  CLI::App& command = *bench.add_subcommand("step", "Time optimizer steps with the state on disk");
  command.add_option("--dir", options.directories, "Where to work; one for each drive")->required();
  add_count(command, "--params", options.parameters, "Number of parameters");
  add_size(command, "--memory", options.memory, "Memory budget", "256MiB");
  add_count(command, "--steps", options.steps, "Steps to time, after four to warm up");
  add_count(command, "--tensors", options.tensors,
            "Cut the parameters into this many tensors; 0 for 16M each");
  command
      .add_option("--tensor-counts", options.tensor_counts,
                  "A real model instead: the elements of each tensor")
      ->delimiter(',')
      ->transform(in_units(parse_count))
      ->type_name("COUNT");
  command.add_option("--rule", options.rule)
      ->check(CLI::IsMember({"adamw", "adam", "sgd", "momentum", "adagrad", "lion"}))
      ->capture_default_str();
  command.add_option("--state", options.state, "Compact state is lossy, and a quarter of the size")
      ->check(CLI::IsMember({"exact", "compact"}))
      ->capture_default_str();
  command.add_option("--dtype", options.dtype, "Of the weights")
      ->check(CLI::IsMember({"bf16", "f16", "f32", "f8_e4m3"}))
      ->capture_default_str();
  command.add_option("--gradient-dtype", options.gradient_dtype)
      ->check(CLI::IsMember({"bf16", "f16", "f32"}));
  command
      .add_option("--device", options.device,
                  "Where weights and gradients live: host, cuda or cuda:N")
      ->capture_default_str();
  command.add_option("--backend", options.io.backend)
      ->check(backend_names())
      ->capture_default_str();
  command.add_option("--threads", options.io.threads, "Worker threads; 0 for one a core");
  command.add_option("--trace", options.io.trace, "Write a Perfetto trace to this file");
  command.add_flag("--unchecked", options.unchecked,
                   "Do not look for gradients that are not finite");
  command.add_flag("--durable", options.durable,
                   "Take a checkpoint after every step, and wait for it");
  command.add_flag("--json", options.json, "Print one JSON object");
  command.footer("Example: swapline bench step --dir /nvme --params 200M --memory 256MiB");
  command.callback([&options] { bench_step(options); });
}

void add_bench_io(CLI::App& bench, BenchIoOptions& options) {
  CLI::App& command =
      *bench.add_subcommand("io", "Time writing and reading tensors, checksums included");
  command.add_option("--dir", options.directories, "Where to work; one for each drive")->required();
  add_size(command, "--size", options.size, "Bytes in all", "1GiB");
  add_size(command, "--tensor-size", options.tensor_sizes, "Bytes a tensor; a list sweeps", "64MiB")
      ->delimiter(',');
  add_size(command, "--memory", options.memory, "Memory budget", "256MiB");
  command.add_option("--depth", options.depths, "Queue depth; a list sweeps")
      ->delimiter(',')
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  command.add_option("--backend", options.backends, "A list sweeps")
      ->delimiter(',')
      ->check(backend_names())
      ->capture_default_str();
  command.add_option("--mode", options.modes, "What to time")
      ->delimiter(',')
      ->check(CLI::IsMember({"write", "read", "mixed"}))
      ->capture_default_str();
  command.add_option("--device", options.device, "Where the tensors live: host, cuda or cuda:N")
      ->capture_default_str();
  command.add_option("--trace", options.trace, "Write a Perfetto trace to this file");
  command.add_flag("--unaligned", options.unaligned, "Start the tensors at an odd address");
  CLI::Option* json =
      command.add_flag("--json", options.json, "Print a JSON object for each combination");
  command.add_flag("--csv", options.csv, "Print a CSV row for each combination")->excludes(json);
  command.footer(
      "Example: swapline bench io --dir /nvme --tensor-size 16KiB,64MiB --backend "
      "io_uring,threads");
  command.callback([&options] { bench_io(options); });
}

/// Adds a command that takes a store, with the options that all such commands have.
template <class Options>
CLI::App& add_store_command(CLI::App& app, const char* name, const char* help, Options& options,
                            Exit (*action)(const Options&), Exit& exit) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("STORE", options.store.path, "A store's directory, or a job's folder")
      ->required();
  command
      .add_option("--drive", options.store.other_drives,
                  "The store's other directories, if they have moved")
      ->allow_extra_args(false);
  add_size(command, "--memory", options.memory, "Memory budget for data", "64MiB");
  command.add_flag("--json", options.json, "Print one JSON object");
  command.callback([&options, action, &exit] { exit = action(options); });
  return command;
}

CLI::Option* add_checkpoint(CLI::App& command, const char* name, std::optional<std::string>& value,
                            const std::string& help) {
  return command.add_option(name, value, help + ": a number, a name or step:N")
      ->type_name("CHECKPOINT");
}

CLI::Option* add_filter(CLI::App& command, StoreCommand& options) {
  return command
      .add_option("--filter", options.filters,
                  "Only IDs that contain this text, or that match it as a pattern with * and ?")
      ->allow_extra_args(false);
}

void add_raw_type(CLI::App& command, StoreArguments& store) {
  command
      .add_option("--raw-dtype", store.raw_type,
                  "The type in DeepSpeed's files, if not as their folders say")
      ->check(CLI::IsMember({"f32", "bf16", "f16"}));
}

void add_inspect(CLI::App& app, InspectOptions& options, Exit& exit) {
  CLI::App& command =
      add_store_command(app, "inspect", "Show what a store or a DeepSpeed swap folder holds",
                        options, inspect_store, exit);
  CLI::Option* id = command.add_option("ID", options.id, "Show this ID's statistics and values");
  add_checkpoint(command, "--checkpoint", options.store.checkpoint, "Show this one");
  add_filter(command, options)->excludes(id);
  CLI::Option* statistics =
      command.add_flag("--statistics", options.statistics, "Show a row for each field of each ID");
  command
      .add_flag("--non-finite", options.non_finite,
                "Find every field with a NaN or an infinity; exit with 1 if there is one")
      ->excludes(statistics)
      ->excludes(id);
  command
      .add_option("--at", options.positions,
                  "Values to show, by flat index as in Python: 0,100:108,-1")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->needs(id);
  command.add_option("--bins", options.bins, "Of the histogram; 0 for none")
      ->check(CLI::Range(0, 1000))
      ->capture_default_str()
      ->needs(id);
  add_raw_type(command, options.store);
  command.footer(
      "Example: swapline inspect /nvme/run --filter 'blocks.0.*'\n"
      "         swapline inspect /nvme/run blocks.0.up --at 0:4,-1\n"
      "         swapline inspect /nvme/run --non-finite");
}

void add_verify(CLI::App& app, StoreCommand& options, Exit& exit) {
  CLI::App& command = add_store_command(
      app, "verify", "Check every checksum, and name what is damaged", options, verify, exit);
  add_checkpoint(command, "--checkpoint", options.store.checkpoint, "Check only this one");
  command.footer("Example: swapline verify /nvme/run");
}

void add_diff(CLI::App& app, DiffOptions& options, Exit& exit) {
  CLI::App& command =
      add_store_command(app, "diff", "Compare two stores, or two checkpoints", options, diff, exit);
  command.add_option("OTHER", options.second.path, "The second store; by default the same");
  command
      .add_option("--other-drive", options.second.other_drives,
                  "The second store's other directories, if they have moved")
      ->allow_extra_args(false);
  add_checkpoint(command, "--from", options.store.checkpoint, "In the first store");
  add_checkpoint(command, "--to", options.second.checkpoint, "In the second store");
  add_filter(command, options);
  command.add_option("--field", options.fields, "Only these fields, such as weights or exp_avg")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--tolerance", options.tolerance,
                     "Let values differ by this much; by default the bits must be the same");
  add_raw_type(command, options.store);
  command.footer(
      "Example: swapline diff /nvme/run /backup/run\n"
      "         swapline diff /nvme/run --from warm --field weights");
}

void add_export(CLI::App& app, ExportOptions& options, Exit& exit) {
  CLI::App& command =
      add_store_command(app, "export", "Write the weights, or all state, as safetensors", options,
                        export_store, exit);
  command.add_option("OUT", options.out, "A .safetensors file, or a folder")->required();
  add_checkpoint(command, "--checkpoint", options.store.checkpoint, "Export this one");
  add_filter(command, options);
  command.add_flag("--state", options.state, "Also write the optimizer's state");
  command.add_option("--dtype", options.dtype, "Convert the weights to this type")
      ->check(CLI::IsMember({"f64", "f32", "bf16", "f16"}));
  add_size(command, "--shard-size", options.shard_size, "For a folder", "5GB");
  add_raw_type(command, options.store);
  command.footer("Example: swapline export /nvme/run model.safetensors --dtype bf16");
}

void add_checkpoints(CLI::App& app, CheckpointsOptions& options, Exit& exit) {
  CLI::App& command =
      add_store_command(app, "checkpoints", "List, roll back, delete or copy checkpoints", options,
                        checkpoints, exit);
  CLI::Option* roll_back =
      add_checkpoint(command, "--roll-back", options.roll_back, "Delete all after this one");
  CLI::Option* remove =
      add_checkpoint(command, "--delete", options.remove, "Delete this one")->excludes(roll_back);
  CLI::Option* copy =
      command.add_option("--copy-to", options.copy_to, "Copy the newest to a new store there")
          ->type_name("DIR")
          ->excludes(roll_back, remove);
  add_checkpoint(command, "--checkpoint", options.store.checkpoint, "Copy this one")->needs(copy);
  command.footer(
      "Example: swapline checkpoints /nvme/run\n"
      "         swapline checkpoints /nvme/run --copy-to /shared/run-backup\n"
      "         swapline checkpoints /nvme/run --roll-back step:1000");
}

void add_doctor(CLI::App& app, DoctorOptions& options) {
  CLI::App& command =
      *app.add_subcommand("doctor", "Say what Swapline can use here, why not, and how to fix it");
  command.add_option("DIR", options.directory, "A directory on the drive")
      ->required()
      ->check(CLI::ExistingDirectory);
  add_size(command, "--memory", options.memory, "The budget to try pinning", "256MiB");
  command.add_flag("--json", options.json, "Print one JSON object");
  command.footer("Example: swapline doctor /nvme");
  command.callback([&options] { doctor(options); });
}

Exit run(int argc, char** argv) {
  CLI::App app("Benchmarks drives and looks into swap stores.", "swapline");
  app.set_version_flag("--version", SWAPLINE_VERSION);
  app.footer("Exit codes: 0 fine, 1 damage or a difference found, 2 could not run.");
  app.require_subcommand(1);
  CLI::App& bench =
      *app.add_subcommand("bench", "Measure this machine; it touches only files that it makes")
           ->require_subcommand(1);
  BenchStepOptions step_options;
  BenchIoOptions io_options;
  InspectOptions inspect_options;
  StoreCommand verify_options;
  DiffOptions diff_options;
  ExportOptions export_options;
  CheckpointsOptions checkpoints_options;
  DoctorOptions doctor_options;
  Exit exit = Exit::fine;
  add_bench_step(bench, step_options);
  add_bench_io(bench, io_options);
  add_inspect(app, inspect_options, exit);
  add_verify(app, verify_options, exit);
  add_diff(app, diff_options, exit);
  add_export(app, export_options, exit);
  add_checkpoints(app, checkpoints_options, exit);
  add_doctor(app, doctor_options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? Exit::fine : Exit::could_not_run;
  }
  if (std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  return exit;
}

}  // namespace
}  // namespace swapline::cli

int main(int argc, char** argv) {
  using swapline::cli::Exit;
  try {
    return static_cast<int>(swapline::cli::run(argc, argv));
  } catch (const swapline::cli::Interrupted& interrupted) {
    return interrupted.end_process();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "swapline: %s\n", error.what());
    const auto* own = dynamic_cast<const swapline::Error*>(&error);
    const bool is_damage = own != nullptr && own->code() == swapline::ErrorCode::corrupt;
    return static_cast<int>(is_damage ? Exit::found : Exit::could_not_run);
  }
}
