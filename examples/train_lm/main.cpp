// Trains a byte-level language model with its optimizer state on disk.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <sstream>

#include "model.hpp"
#include "swapline/zero3.hpp"
#include "text.hpp"

namespace train_lm {
namespace {

using swapline::format_size;

struct Settings {
  std::filesystem::path text;
  std::vector<std::filesystem::path> directories;
  std::string parameters = "10M";
  std::string memory = "128MiB";
  std::string weights = "host";
  std::string steps = "20";
  std::size_t batch = 128;
  std::uint64_t seed = 1;
  std::optional<double> lr;
  bool resume = false;
  bool json = false;
};

struct StepReport {
  std::uint64_t step;
  double loss;
  double grad_norm;
  double seconds;
  std::uint64_t bytes_read;
  std::uint64_t bytes_written;
};

void print(const StepReport& report, std::uint64_t total_steps, bool json) {
  if (json) {
    const nlohmann::ordered_json line = {{"step", report.step},
                                         {"loss", report.loss},
                                         {"grad_norm", report.grad_norm},
                                         {"seconds", report.seconds},
                                         {"bytes_read", report.bytes_read},
                                         {"bytes_written", report.bytes_written}};
    fmt::print("{}\n", line.dump());
  } else {
    const auto bar = static_cast<std::size_t>(std::clamp(report.loss * 4, 0.0, 24.0));
    fmt::print("step {:>4}/{}  loss {:6.4f} {:<24} {:6.2f} s  read {:>9}  wrote {:>9}\n",
               report.step, total_steps, report.loss, std::string(bar, '#'), report.seconds,
               format_size(report.bytes_read), format_size(report.bytes_written));
  }
  std::fflush(stdout);
}

void train(const Settings& settings) {
  constexpr double warmup_steps = 5;
  const std::uint64_t memory = swapline::parse_size(settings.memory);
  const std::uint64_t total_steps = swapline::parse_count(settings.steps);
  const Dimensions dimensions =
      Dimensions::for_parameters(swapline::parse_count(settings.parameters));
  const double lr = settings.lr.value_or(0.25 / static_cast<double>(dimensions.width));
  Text text(settings.text);
  Model model(dimensions, settings.seed);

  using swapline::zero3::Placement;
  swapline::zero3::Driver driver(
      {.swapper = {.paths = settings.directories, .memory = memory, .durable = settings.resume},
       .weights = settings.weights == "nvme" ? Placement::nvme : Placement::host},
      {swapline::AdamW{.lr = lr, .beta2 = 0.99}}, model.layers());
  swapline::OptimizerSwapper& swapper = driver.swapper();

  // The sampler's state travels with each checkpoint, so a resumed run sees the same batches.
  std::mt19937_64 random(settings.seed);
  if (const auto& resumed = driver.resumed()) std::istringstream(resumed->extra) >> random;
  if (!settings.json) {
    fmt::print("{} parameters in {} blocks of width {}; {} of text\n",
               swapline::format_count(dimensions.parameters()), dimensions.blocks, dimensions.width,
               format_size(text.size()));
    fmt::print("{} of optimizer state through {} of memory, on {}\n",
               format_size(12 * dimensions.parameters()), format_size(memory),
               swapper.report().backend);
    if (driver.resumed()) fmt::print("resumed after step {}\n", swapper.steps_done());
  }

  for (std::uint64_t step = swapper.steps_done() + 1; step <= total_steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    const swapline::Stats before = swapper.stats();
    swapper.rule<swapline::AdamW>().lr =
        lr * std::min(1.0, static_cast<double>(step) / warmup_steps);
    model.set_batch(text.sample(settings.batch, random));
    driver.forward();
    driver.backward();
    const swapline::StepResult result = driver.step({.max_grad_norm = 1.0});
    if (!result.applied) {
      throw std::runtime_error(fmt::format(
          "the gradient of {} is not finite at step {}; lower --lr", result.non_finite_id, step));
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    const swapline::Stats after = swapper.stats();
    print({step, model.loss(), result.grad_norm, elapsed.count(),
           after.bytes_read - before.bytes_read, after.bytes_written - before.bytes_written},
          total_steps, settings.json);
    if (settings.resume)
      driver.checkpoint({.extra = (std::ostringstream() << random).str()}).detach();
  }
  swapper.close();
}

int run(int argc, char** argv) {
  Settings settings;
  CLI::App app("Trains a byte-level language model with its optimizer state on disk.", "train_lm");
  app.option_defaults()->always_capture_default();
  app.add_option("--text", settings.text, "Any file to learn from")
      ->required()
      ->check(CLI::ExistingFile);
  app.add_option("--dir", settings.directories, "Where the state goes; one for each drive")
      ->required();
  app.add_option("--params", settings.parameters, "Size of the model");
  app.add_option("--memory", settings.memory, "Memory budget of the swapper");
  app.add_option("--steps", settings.steps, "Total number of steps to reach");
  app.add_option("--batch", settings.batch, "Bytes to predict in each step")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("--lr", settings.lr, "Learning rate; by default it follows from the width");
  app.add_option("--seed", settings.seed, "For the first weights and the batches");
  app.add_option("--weights", settings.weights, "Where the weights live")
      ->check(CLI::IsMember({"host", "nvme"}));
  app.add_flag("--resume", settings.resume,
               "Make DIR a durable store: checkpoint every step, and continue from it");
  app.add_flag("--json", settings.json, "Print a JSON object for each step");
  app.footer(
      "Example: train_lm --text README.md --dir /nvme/run --params 100M --steps 20 --resume");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  train(settings);
  return 0;
}

}  // namespace
}  // namespace train_lm

int main(int argc, char** argv) {
  try {
    return train_lm::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "train_lm: %s\n", error.what());
    return 2;
  }
}
