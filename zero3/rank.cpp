#include "zero3/rank.hpp"

#include <algorithm>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"
#include "swapper/rules/compact.hpp"
#include "swapper/store/checksum.hpp"

namespace swapline::zero3 {
namespace {

DriverOptions checked(const DriverOptions& options, const std::vector<Rule>& rules) {
  if (rules.empty() || !options.ranks)
    fail(ErrorCode::invalid_argument, "the driver needs a rule, and ranks");
  if (options.dtype != DType::bf16 && options.dtype != DType::f16 && options.dtype != DType::f32) {
    fail(ErrorCode::invalid_argument, "the driver trains bf16, f16 or f32 weights, not {}",
         name_of(options.dtype));
  }
  if (options.state == Placement::device) {
    fail(ErrorCode::invalid_argument,
         "optimizer state lives on the host or on NVMe, not on the device");
  }
  if (options.weights == Placement::device && options.device.on_host()) {
    fail(ErrorCode::invalid_argument,
         "weights can live on the device only if the layers run on a GPU");
  }
  if (const Place wire = options.ranks->place();
      !wire.on_host() && wire.gpu != options.device.gpu) {
    fail(ErrorCode::invalid_argument, "the ranks talk through {}, but the layers run on {}",
         wire.name(), options.device.name());
  }
  return options;
}

/// Ranks that differ would otherwise wait for each other, or add up what does not match.
void require_same_job(const DriverOptions& options, const Plan& plan) {
  const std::vector<std::string> jobs = options.ranks->exchange(
      fmt::format("{} {} {} {}", store::checksum_of(plan.signature.data(), plan.signature.size()),
                  name_of(options.dtype), options.bucket_bytes, options.swapper.durable));
  const auto other =
      std::ranges::find_if(jobs, [&](const std::string& job) { return job != jobs.front(); });
  if (other == jobs.end()) return;
  fail(ErrorCode::layout_mismatch, "rank {} has other layers or options than rank 0",
       other - jobs.begin());
}

/// A budget whose cache holds all of this rank's state beside what the user gave.
std::uint64_t memory_with_state(const SwapperOptions& options, const std::vector<Rule>& rules,
                                const Plan& plan) {
  std::uint64_t bytes = options.memory;
  for (const Partition& partition : plan.partitions) {
    if (!partition.trainable || partition.group >= rules.size()) continue;
    const std::uint64_t arrays =
        rules[partition.group].kernel().fields.size() + (partition.dtype == DType::f32 ? 0 : 1);
    const bool is_compact =
        options.state == StateKind::compact && rules::has_compact_state(partition.dtype);
    // The extras bound the padding of tiles, and the ranges of compact codes.
    bytes += (is_compact ? arrays * partition.own.count * 9 / 8
                         : arrays * partition.own.count * sizeof(float)) +
             partition.members.size() * 2 * block_bytes;
  }
  return bytes +
         std::max<std::uint64_t>(bytes / 15, 10_MiB * options.paths.size());  // For staging.
}

SwapperOptions swapper_options(const DriverOptions& options, const std::vector<Rule>& rules,
                               const Plan& plan) {
  require_same_job(options, plan);
  SwapperOptions result = options.swapper;
  if (options.state == Placement::host) result.memory = memory_with_state(result, rules, plan);
  if (plan.ranks > 1) {
    result.ranks = {
        options.ranks->rank(), plan.ranks,
        [peers = options.ranks](const std::string& own) { return peers->exchange(own); }};
  }
  return result;
}

}  // namespace

Rank::Rank(const DriverOptions& given, const std::vector<Rule>& rules,
           const std::vector<Layer>& layers)
    : options(checked(given, rules)),
      peers(*options.ranks),
      plan(layers, options.dtype, peers.rank(), peers.count()),
      memory(options.device, options.swapper.io),
      swapper(swapper_options(options, rules, plan), rules.front()) {
  for (std::size_t group = 1; group < rules.size(); ++group) swapper.add_group(rules[group]);
  std::optional<Place> home;
  if (options.weights != Placement::nvme)
    home = options.weights == Placement::device ? options.device : Place::host();
  for (const Partition& partition : plan.partitions) {
    shards.emplace_back(partition, swapper, memory, home, options.dtype, peers.rank());
  }
}

}  // namespace swapline::zero3
