#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <list>
#include <numeric>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "swapline/optimizer.hpp"

#include "swapper/store/scratch.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/workload.hpp"

namespace swapline::cli {
namespace {

// The logs of staggered tiles are as long as they will get after this many steps.
constexpr std::uint64_t warmup_steps = 4;
constexpr std::uint64_t default_tensor_elements = 1U << 24U;

Rule rule_named(const std::string& name) {
  if (name == "adam") return Adam{};
  if (name == "sgd") return Sgd{};
  if (name == "momentum") return Sgd{.momentum = 0.9};
  if (name == "adagrad") return Adagrad{};
  if (name == "lion") return Lion{};
  return AdamW{};
}

/// One array that holds all tensors end to end, filled with values between -reach and reach.
class RandomTensors {
 public:
  RandomTensors(Place place, DType dtype, std::uint64_t count, float reach, std::uint64_t seed)
      : buffer_(place, bytes_of(dtype, count)), place_(place), dtype_(dtype) {
    buffer_.visit(
        0, bytes_of(dtype, count), true, [&](std::size_t offset, std::span<std::byte> part) {
          std::vector<float> values(part.size() / bytes_of(dtype, 1));
          std::uint64_t index = (seed << 48U) + offset;
          for (float& value : values)
            value =
                reach *
                (static_cast<float>(static_cast<int>(random_word(index++) >> 40U)) * 0x1p-23F - 1);
          convert(view_of(values), {part.data(), dtype, {values.size()}});
        });
  }

  TensorView slice(std::uint64_t first, std::uint64_t count) const {
    return {buffer_.data() + bytes_of(dtype_, first), dtype_, {count}, place_};
  }

 private:
  Buffer buffer_;
  Place place_;
  DType dtype_;
};

/// Not getrusage's figure, which starts from that of whatever program launched this one.
std::uint64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  std::uint64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1_KiB;
}

/// The kernel's counters for this process.
struct Usage {
  double cpu_seconds;
  double bytes_read;
  double bytes_written;

  static Usage now() {
    constexpr double sector = 512;
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    const auto seconds = [](timeval time) {
      return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec);
    };
    return {seconds(usage.ru_utime) + seconds(usage.ru_stime),
            sector * static_cast<double>(usage.ru_inblock),
            sector * static_cast<double>(usage.ru_oublock)};
  }
};

class StepBenchmark {
 public:
  explicit StepBenchmark(const BenchStepOptions& options) : options_(options) {}

  Json run() {
    const Place place = parse_place(options_.device);
    const DType dtype = dtype_named(options_.dtype);
    const DType gradient_dtype = !options_.gradient_dtype.empty()
                                     ? dtype_named(options_.gradient_dtype)
                                 : dtype == DType::f8_e4m3 ? DType::bf16
                                                           : dtype;
    ProgressBar progress(static_cast<double>(warmup_steps + options_.steps + 1));
    progress.begin("making weights and gradients", 1);
    const float scale = dtype == DType::f8_e4m3 ? 0x1p-12F : 1;
    const RandomTensors weights(place, dtype, options_.parameters, 0.05F / scale, 1);
    const RandomTensors gradients(place, gradient_dtype, options_.parameters, 0.01F, 2);

    const Stopwatch setup;
    OptimizerSwapper swapper(
        {.paths = directories(),
         .memory = options_.memory,
         .durable = options_.durable,
         .io = options_.io,
         .state = options_.state == "compact" ? StateKind::compact : StateKind::exact},
        rule_named(options_.rule));
    std::uint64_t first = 0;
    for (const std::uint64_t count : options_.tensor_counts) {
      items_.push_back(
          {swapper.add(fmt::format("tensor.{}", items_.size()), weights.slice(first, count),
                       {.gradient_type = gradient_dtype, .scale = scale}),
           gradients.slice(first, count)});
      first += count;
    }
    const double setup_seconds = setup.seconds();

    for (std::uint64_t index = 0; index < warmup_steps; ++index) {
      progress.begin("warming up", 1);
      step(swapper);
    }
    Json result = measure(swapper, progress);
    result["setup_seconds"] = setup_seconds;
    result["caller_bytes"] = place.on_host() ? bytes_of(dtype, options_.parameters) +
                                                   bytes_of(gradient_dtype, options_.parameters)
                                             : 0;
    swapper.close();
    return result;
  }

 private:
  /// A durable store goes into a scratch directory too, so that only this program's files are
  /// touched.
  Paths directories() {
    if (!options_.durable) return options_.directories;
    Paths paths;
    for (const auto& directory : options_.directories) {
      std::filesystem::create_directories(directory);
      paths.push_back(scratch_.emplace_back(directory).path());
    }
    return paths;
  }

  void step(OptimizerSwapper& swapper) const {
    for (const PutItem& item : items_) swapper.set_gradient(item.id, item.tensor);
    if (!swapper.step({.check_gradients = !options_.unchecked}).applied)
      fail(ErrorCode::corrupt, "a step found a gradient that is not finite");
    if (options_.durable) swapper.checkpoint().wait();
  }

  Json measure(OptimizerSwapper& swapper, ProgressBar& progress) const {
    const Usage before = Usage::now();
    const double stalled_before = swapper.stats().stall_seconds;
    std::vector<double> times;
    while (times.size() < options_.steps) {
      progress.begin(fmt::format("step {} of {}", times.size() + 1, options_.steps), 1);
      const Stopwatch stopwatch;
      step(swapper);
      times.push_back(stopwatch.seconds());
    }
    const Usage after = Usage::now();
    const Stats stats = swapper.stats();
    const auto steps = static_cast<double>(options_.steps);
    const double updates = steps * static_cast<double>(options_.parameters);
    const double seconds = std::accumulate(times.begin(), times.end(), 0.0);
    return {{"params", options_.parameters},
            {"memory_bytes", options_.memory},
            {"backend", swapper.report().backend},
            {"state", options_.state},
            {"durable", options_.durable},
            {"step_seconds", seconds / steps},
            {"each_step_seconds", times},
            {"stall_seconds", (stats.stall_seconds - stalled_before) / steps},
            {"ns_per_param", seconds / updates * 1e9},
            {"cpu_ns_per_param", (after.cpu_seconds - before.cpu_seconds) / updates * 1e9},
            {"read_bytes_per_param", (after.bytes_read - before.bytes_read) / updates},
            {"written_bytes_per_param", (after.bytes_written - before.bytes_written) / updates},
            {"peak_resident_bytes", peak_resident_bytes()},
            {"disk_bytes", stats.disk_reserved}};
  }

  const BenchStepOptions& options_;
  std::list<store::ScratchDirectory> scratch_;
  std::vector<PutItem> items_;
};

void print_text(const BenchStepOptions& options, const Json& result) {
  const auto number = [&](const char* key) { return result.at(key).get<double>(); };
  const auto size = [&](const char* key) {
    return format_size(result.at(key).get<std::uint64_t>());
  };
  fmt::print("{} with {} state, {} {} parameters, {} of memory, {}{}\n", options.rule,
             options.state, format_count(options.parameters), options.dtype, size("memory_bytes"),
             result.at("backend").get<std::string>(),
             options.durable ? ", a checkpoint after every step" : "");
  Table table("ll");
  table.add({"step", fmt::format("{:.3f} s, or {:.2f} ns a parameter (mean of {})",
                                 number("step_seconds"), number("ns_per_param"), options.steps)});
  table.add({"waiting for I/O", fmt::format("{:.3f} s a step", number("stall_seconds"))});
  table.add({"CPU time", fmt::format("{:.2f} ns a parameter", number("cpu_ns_per_param"))});
  table.add({"disk traffic",
             fmt::format("{:.2f} bytes read and {:.2f} written a parameter",
                         number("read_bytes_per_param"), number("written_bytes_per_param"))});
  table.add({"disk space", size("disk_bytes")});
  table.add({"peak memory", fmt::format("{}, of which weights and gradients {}",
                                        size("peak_resident_bytes"), size("caller_bytes"))});
  table.print();
}

}  // namespace

void bench_step(BenchStepOptions options) {
  constexpr std::uint64_t most_tensors = 10'000'000;
  std::vector<std::uint64_t>& counts = options.tensor_counts;
  if (!counts.empty())
    options.parameters = std::accumulate(counts.begin(), counts.end(), std::uint64_t{0});
  if (options.parameters == 0 || options.steps == 0 || options.tensors > most_tensors) {
    fail(ErrorCode::invalid_argument,
         "--params and --steps must be at least 1, and --tensors at most 10M");
  }
  if (counts.empty()) {
    const std::uint64_t largest =
        options.tensors > 0 ? divide_up(options.parameters, options.tensors)
                            : std::max(default_tensor_elements, options.parameters / most_tensors);
    for (std::uint64_t left = options.parameters; left > 0; left -= counts.back())
      counts.push_back(std::min(left, largest));
  }
  const Json result = StepBenchmark(options).run();
  options.json ? print_json(result) : print_text(options, result);
}

}  // namespace swapline::cli
