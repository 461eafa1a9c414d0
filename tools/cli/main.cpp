#include <CLI/CLI.hpp>
#include <cstdio>

#include "swapline/error.hpp"
#include "tools/cli/commands.hpp"

namespace swapline::cli {
namespace {

constexpr int exit_damage = 1;
constexpr int exit_could_not_run = 2;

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

void add_inspect(CLI::App& app, InspectOptions& options) {
  CLI::App& command =
      *app.add_subcommand("inspect", "Show what a store holds, even while it is in use");
  command.add_option("STORE", options.store, "The store's directory")->required();
  command.add_option("ID", options.id, "Show this ID alone");
  command
      .add_option("--drive", options.other_drives,
                  "The store's other directories, if they have moved")
      ->allow_extra_args(false);
  command.add_flag("--json", options.json, "Print one JSON object");
  command.footer("Example: swapline inspect /nvme/run blocks.0.up");
  command.callback([&options] { inspect(options); });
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

int run(int argc, char** argv) {
  CLI::App app("Benchmarks drives and looks into swap stores.", "swapline");
  app.set_version_flag("--version", SWAPLINE_VERSION);
  app.footer("Exit codes: 0 fine, 1 damage found, 2 could not run.");
  app.require_subcommand(1);
  CLI::App& bench =
      *app.add_subcommand("bench", "Measure this machine; it touches only files that it makes")
           ->require_subcommand(1);
  BenchStepOptions step_options;
  BenchIoOptions io_options;
  InspectOptions inspect_options;
  DoctorOptions doctor_options;
  add_bench_step(bench, step_options);
  add_bench_io(bench, io_options);
  add_inspect(app, inspect_options);
  add_doctor(app, doctor_options);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : exit_could_not_run;
  }
  if (std::fflush(stdout) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot write the output");
  return 0;
}

}  // namespace
}  // namespace swapline::cli

int main(int argc, char** argv) {
  try {
    return swapline::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "swapline: %s\n", error.what());
    const auto* own = dynamic_cast<const swapline::Error*>(&error);
    const bool is_damage = own != nullptr && own->code() == swapline::ErrorCode::corrupt;
    return is_damage ? swapline::cli::exit_damage : swapline::cli::exit_could_not_run;
  }
}
