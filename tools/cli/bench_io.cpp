#include <fmt/format.h>

#include <algorithm>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/io_trial.hpp"

namespace swapline::cli {
namespace {

constexpr std::uint64_t most_io_tensors = 1U << 24U;
constexpr std::array percentiles = {50, 90, 99};

bool wants(const BenchIoOptions& options, std::string_view mode) {
  return std::ranges::contains(options.modes, mode);
}

/// A figure that was not asked for is null.
Json run_trial(const BenchIoOptions& options, const IoTrial::Settings& settings,
               ProgressBar& progress) {
  IoTrial trial(settings, progress);
  Json row = {{"backend", trial.backend()},
              {"device", settings.place.name()},
              {"tensor_bytes", settings.tensor_size},
              {"tensors", settings.tensor_count},
              {"queue_depth", settings.store.io.queue_depth}};
  // A file system does more work the first time that it writes a block, so that is timed apart.
  row["first_write_bytes_per_second"] = trial.bandwidth("writing new blocks", 1);
  if (wants(options, "write")) trial.erase_all();
  row["write_bytes_per_second"] =
      wants(options, "write") ? Json(trial.bandwidth("writing", 1)) : Json();
  const double read_rate = trial.bandwidth("reading", 0);  // Always, as this verifies the writes.
  row["read_bytes_per_second"] = wants(options, "read") ? Json(read_rate) : Json();
  const bool mixes = wants(options, "mixed") && settings.tensor_count > 1;
  row["mixed_bytes_per_second"] =
      mixes ? Json(trial.bandwidth("reading and writing", 0.5)) : Json();

  for (const std::string_view mode : {"write", "read"}) {
    const std::vector<double> samples =
        wants(options, mode) ? trial.latencies(mode == "write") : std::vector<double>();
    for (const int percent : percentiles) {
      row[fmt::format("{}_latency_p{}_seconds", mode, percent)] =
          samples.empty() ? Json() : Json(samples[divide_up(samples.size() * percent, 100) - 1]);
    }
  }
  return row;
}

void print_csv(const std::vector<Json>& rows) {
  std::vector<std::string> keys;
  for (const auto& item : rows.front().items()) keys.push_back(item.key());
  fmt::print("{}\n", fmt::join(keys, ","));
  for (const Json& row : rows) {
    std::vector<std::string> cells;
    for (const Json& cell : row)
      cells.push_back(cell.is_null()     ? ""
                      : cell.is_string() ? cell.get<std::string>()
                                         : cell.dump());
    fmt::print("{}\n", fmt::join(cells, ","));
  }
}

void print_table(const std::vector<Json>& rows) {
  Table table("lrrrrrrrr");
  table.add({"", "", "", "new blocks", "write", "read", "mixed", "one put, ms", "one get, ms"});
  table.add(
      {"backend", "tensor", "depth", "GB/s", "GB/s", "GB/s", "GB/s", "p50/p90/p99", "p50/p90/p99"});
  for (const Json& row : rows) {
    const auto figure = [&](const std::string& key, double factor) {
      return row.at(key).is_null() ? "-"
                                   : fmt::format("{:.2f}", row.at(key).get<double>() * factor);
    };
    std::vector<std::string> cells = {row.at("backend"), format_size(row.at("tensor_bytes")),
                                      row.at("queue_depth").dump()};
    for (const char* mode : {"first_write", "write", "read", "mixed"}) {
      cells.push_back(figure(fmt::format("{}_bytes_per_second", mode), 1e-9));
    }
    for (const char* mode : {"write", "read"}) {
      std::vector<std::string> times;
      for (const int percent : percentiles)
        times.push_back(figure(fmt::format("{}_latency_p{}_seconds", mode, percent), 1e3));
      cells.push_back(fmt::format("{}", fmt::join(times, "/")));
    }
    table.add(cells);
  }
  table.print();
  fmt::print("All data was read back and verified.\n");
}

std::vector<IoTrial::Settings> plan_trials(const BenchIoOptions& options) {
  const Place place = parse_place(options.device);
  std::vector<IoTrial::Settings> trials;
  for (const std::uint64_t wanted_size : options.tensor_sizes) {
    const std::uint64_t size = std::min(wanted_size, options.size);
    if (size == 0)
      fail(ErrorCode::invalid_argument, "--size and --tensor-size must be at least 1 byte");
    if (options.size / size > most_io_tensors) {
      fail(ErrorCode::invalid_argument,
           "{} in tensors of {} makes more than the limit of {} tensors", format_size(options.size),
           format_size(size), most_io_tensors);
    }
    for (const std::string& backend : options.backends) {
      for (const unsigned depth : options.depths) {
        const StoreOptions store{
            .paths = options.directories,
            .memory = options.memory,
            .durable = false,
            .io = {.backend = backend, .queue_depth = depth, .trace = options.trace}};
        trials.push_back({store, size, options.size / size, place, options.unaligned});
      }
    }
  }
  return trials;
}

}  // namespace

void bench_io(const BenchIoOptions& options) {
  const std::vector<IoTrial::Settings> trials = plan_trials(options);
  std::vector<Json> rows;
  {
    const std::size_t passes =
        2 + (wants(options, "write") ? 1 : 0) + (wants(options, "mixed") ? 1 : 0);
    ProgressBar progress(static_cast<double>(trials.size() * passes));
    for (const IoTrial::Settings& trial : trials)
      rows.push_back(run_trial(options, trial, progress));
  }
  if (options.json) {
    std::ranges::for_each(rows, print_json);
  } else {
    options.csv ? print_csv(rows) : print_table(rows);
  }
}

}  // namespace swapline::cli
