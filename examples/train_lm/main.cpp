// Trains a byte-level language model with its optimizer state on disk.

#include <CLI/CLI.hpp>
#include <cstdio>

#include "training.hpp"

namespace train_lm {
namespace {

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
  app.add_option("--memory", settings.memory, "Memory budget of each rank's swapper");
  app.add_option("--steps", settings.steps, "Total number of steps to reach");
  app.add_option("--batch", settings.batch, "Bytes to predict in each step, on all ranks together")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("--lr", settings.lr, "Learning rate; by default it follows from the width");
  app.add_option("--seed", settings.seed, "For the first weights and the batches");
  app.add_option("--clip", settings.clip,
                 "Greatest gradient norm; with 0, layers update during backward")
      ->check(CLI::NonNegativeNumber);
  app.add_option("--device", settings.device, "Where the model runs")
      ->check(CLI::IsMember({"host", "cuda"}));
  app.add_option("--weights", settings.weights, "Where the weights live")
      ->check(CLI::IsMember({"device", "host", "nvme"}));
  app.add_option("--optimizer", settings.optimizer, "Where the optimizer state lives")
      ->check(CLI::IsMember({"host", "nvme"}));
  app.add_option("--state", settings.state, "Compact state is lossy, and a quarter of the size")
      ->check(CLI::IsMember({"exact", "compact"}));
  app.add_option("--activation-memory", settings.activation_memory,
                 "Activations past this go to disk");
  app.add_flag("--overlap,!--no-overlap", settings.overlap,
               "Hide each step behind the next forward pass");
  app.add_option("--load", settings.load, "Start from this safetensors file or folder")
      ->check(CLI::ExistingPath);
  app.add_option("--export", settings.export_to,
                 "At the end, write the weights here as safetensors");
  app.add_option("--shard-size", settings.shard_size, "Of the exported files");
  app.add_option("--held-out", settings.held_out, "Report the loss on this file too")
      ->check(CLI::ExistingFile);
  app.add_option("--evaluate-every", settings.evaluate_every, "Steps between those reports")
      ->check(CLI::PositiveNumber);
  app.add_flag("--resume", settings.resume,
               "Make DIR a durable store: checkpoint every step, and continue from it");
  app.add_flag("--json", settings.json, "Print a JSON object for each step");
  app.footer(
      "Example: mpirun -n 2 train_lm --text README.md --dir /nvme/run --params 100M --resume");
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
