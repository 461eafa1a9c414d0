#include "training.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <sstream>

#include "model.hpp"

namespace train_lm {
namespace {

namespace zero3 = swapline::zero3;
using swapline::format_size;
using Clock = std::chrono::steady_clock;

std::shared_ptr<zero3::Collectives> launched_ranks() {
#ifdef TRAIN_LM_WITH_MPI
  return zero3::mpi_ranks();
#else
  return zero3::single_rank();
#endif
}

zero3::Placement placement_named(const std::string& name) {
  if (name == "device") return zero3::Placement::device;
  return name == "nvme" ? zero3::Placement::nvme : zero3::Placement::host;
}

/// NCCL, if each rank has a GPU of its own.
std::shared_ptr<zero3::Collectives> fastest(std::shared_ptr<zero3::Collectives> ranks,
                                            swapline::Place place, unsigned local_rank) {
  if (place.on_host() || ranks->count() == 1 ||
      ranks->sum(local_rank == static_cast<unsigned>(place.gpu) ? 0 : 1) > 0)
    return ranks;
  return zero3::nccl_ranks(std::move(ranks), place.gpu);
}

class Training {
 public:
  explicit Training(const Settings& settings)
      : settings_(settings),
        total_steps_(swapline::parse_count(settings.steps)),
        shard_size_(swapline::parse_size(settings.shard_size)),
        dimensions_(Dimensions::for_parameters(swapline::parse_count(settings.parameters))),
        lr_(settings.lr.value_or(0.25 / static_cast<double>(dimensions_.width))),
        text_(settings.text),
        held_out_(settings.held_out.empty() ? std::nullopt
                                            : std::optional<Text>(settings.held_out)),
        ranks_(launched_ranks()),
        local_rank_(zero3::local_rank(*ranks_)),
        model_(settings.device == "cuda" ? cuda_model(dimensions_, local_rank_)
                                         : host_model(dimensions_)),
        driver_(driver_options(), {swapline::AdamW{.lr = lr_, .beta2 = 0.99}},
                model_->layers(settings.seed)),
        random_(settings.seed) {
    // The sampler's state travels with each checkpoint, so a resumed run sees the same batches.
    if (const auto& resumed = driver_.resumed()) std::istringstream(resumed->extra) >> random_;
  }

  void run() {
    swapline::OptimizerSwapper& swapper = driver_.swapper();
    if (!settings_.json && ranks_->rank() == 0) introduce();
    reported_ = swapper.stats();
    for (std::uint64_t step = swapper.steps_done() + 1; step <= total_steps_; ++step) {
      report(take_step(step));
      if (settings_.resume)
        driver_.checkpoint({.extra = (std::ostringstream() << random_).str()}).detach();
    }
    if (!settings_.export_to.empty()) driver_.export_weights(settings_.export_to, shard_size_);
    swapper.close();
  }

 private:
  zero3::DriverOptions driver_options() const {
    if (settings_.batch < ranks_->count())
      throw std::runtime_error("--batch must be at least the number of ranks");
    return {.swapper = {.paths = settings_.directories,
                        .memory = swapline::parse_size(settings_.memory),
                        .durable = settings_.resume,
                        .state = settings_.state == "compact" ? swapline::StateKind::compact
                                                              : swapline::StateKind::exact},
            .weights = placement_named(settings_.weights),
            .state = placement_named(settings_.optimizer),
            .device = model_->place(),
            .ranks = fastest(ranks_, model_->place(), local_rank_),
            .initial_weights = settings_.load,
            .overlap = settings_.overlap,
            .activation_memory = swapline::parse_size(settings_.activation_memory)};
  }

  void introduce() {
    fmt::print("{} parameters in {} blocks of width {}; {} of text\n",
               swapline::format_count(dimensions_.parameters()), dimensions_.blocks,
               dimensions_.width, format_size(text_.size()));
    fmt::print("{} optimizer state through {} of memory a rank; ranks: {}; backend: {}\n",
               settings_.state, format_size(driver_.swapper().stats().memory_budget),
               ranks_->count(), driver_.swapper().report().backend);
    if (const auto& resumed = driver_.resumed()) {
      fmt::print("resumed after step {}; ranks that saved it: {}\n", resumed->checkpoint.step,
                 resumed->saved_ranks);
    }
  }

  /// Every rank draws the whole batch and keeps its share, so their number changes no batch.
  double forward(const std::vector<Example>& batch, swapline::ActivationOffload* checkpoints) {
    const auto bound = [&](unsigned rank) {
      return batch.data() + batch.size() * rank / ranks_->count();
    };
    model_->set_batch({bound(ranks_->rank()), bound(ranks_->rank() + 1)}, batch.size(),
                      checkpoints);
    driver_.forward();
    return ranks_->sum(model_->loss());
  }

  nlohmann::ordered_json take_step(std::uint64_t step) {
    constexpr double warmup_steps = 5;
    constexpr std::size_t held_out_examples = 8192;
    const auto start = Clock::now();
    driver_.swapper().rule<swapline::AdamW>().lr =
        lr_ * std::min(1.0, static_cast<double>(step) / warmup_steps);
    const double loss = forward(text_.sample(settings_.batch, random_), &driver_.activations());
    const bool clips = settings_.clip > 0;
    driver_.backward({.update = !clips && settings_.overlap});
    const swapline::StepResult result =
        driver_.step({.max_grad_norm = clips ? std::optional(settings_.clip) : std::nullopt});
    if (!result.applied) {
      throw std::runtime_error(fmt::format(
          "the gradient of {} is not finite at step {}; lower --lr",
          result.non_finite_id.empty() ? "another rank's slice" : result.non_finite_id, step));
    }
    // With overlap, a step's update is counted in the step after it.
    const swapline::Stats before = std::exchange(reported_, driver_.swapper().stats());
    const auto on_all_ranks = [&](std::uint64_t bytes) {
      return static_cast<std::uint64_t>(ranks_->sum(static_cast<double>(bytes)));
    };
    nlohmann::ordered_json line = {
        {"step", step},
        {"loss", loss},
        {"grad_norm", result.grad_norm},
        {"seconds", std::chrono::duration<double>(Clock::now() - start).count()},
        {"bytes_read", on_all_ranks(reported_.bytes_read - before.bytes_read)},
        {"bytes_written", on_all_ranks(reported_.bytes_written - before.bytes_written)}};
    if (held_out_ && (step % settings_.evaluate_every == 0 || step == total_steps_)) {
      std::mt19937_64 always_the_same;  // NOLINT(bugprone-random-generator-seed)
      line["held_out_loss"] =
          forward(held_out_->sample(held_out_examples, always_the_same), nullptr);
    }
    return line;
  }

  void report(const nlohmann::ordered_json& line) const {
    if (ranks_->rank() != 0) return;
    if (settings_.json) {
      fmt::print("{}\n", line.dump());
    } else {
      const double loss = line["loss"];
      fmt::print("step {:>4}/{}  loss {:6.4f} {:<24} {:6.2f} s  read {:>9}  wrote {:>9}{}\n",
                 line["step"].get<std::uint64_t>(), total_steps_, loss,
                 std::string(static_cast<std::size_t>(std::clamp(loss * 4, 0.0, 24.0)), '#'),
                 line["seconds"].get<double>(), format_size(line["bytes_read"]),
                 format_size(line["bytes_written"]),
                 line.contains("held_out_loss")
                     ? fmt::format("  held out {:6.4f}", line["held_out_loss"].get<double>())
                     : "");
    }
    std::fflush(stdout);
  }

  const Settings& settings_;
  const std::uint64_t total_steps_;
  const std::uint64_t shard_size_;
  const Dimensions dimensions_;
  const double lr_;
  Text text_;
  std::optional<Text> held_out_;
  const std::shared_ptr<zero3::Collectives> ranks_;
  const unsigned local_rank_;
  const std::unique_ptr<Model> model_;
  zero3::Driver driver_;
  std::mt19937_64 random_;
  swapline::Stats reported_;
};

}  // namespace

void train(const Settings& settings) { Training(settings).run(); }

}  // namespace train_lm
