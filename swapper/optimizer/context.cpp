#include "swapper/optimizer/context.hpp"

#include <algorithm>

#include "aio/fail.hpp"
#include "swapper/optimizer/agreement.hpp"
#include "swapper/optimizer/section.hpp"
#include "swapper/store/loss.hpp"

namespace swapline::optimizer {
namespace {

// Staging is a small share of the budget, since what it takes the cache cannot have.
constexpr std::uint64_t staging_divisor = 16;
constexpr std::uint64_t least_staging = 10_MiB;
constexpr std::uint64_t most_staging_per_drive = 128_MiB;

// A tile keeps its staging through a read and a write, so a drive that is slow to answer needs much
// of it. State that dwarfs the cache gets more, where that adds no more than 2% to the traffic.
constexpr std::uint64_t state_per_staging = 50;
constexpr std::uint64_t ample_staging_per_drive = 64_MiB;

constexpr std::uint32_t largest_default_tile = 1U << 18U;

Error naming_owner(const store::SectionLoss& loss) {
  const Layout layout = read_section(*loss.manifest).layout;
  const auto owner = std::ranges::find_if(layout.tiles, [&](const Tile& tile) {
    return std::ranges::contains(tile.saved_extents(), loss.extent);
  });
  return owner != layout.tiles.end() ? layout.about(*owner, loss) : Error(loss);
}

std::shared_ptr<store::TensorStore> open_store(const SwapperOptions& options) {
  if (options.tile_elements % cut_alignment != 0 || options.tile_elements > largest_tile) {
    fail(ErrorCode::invalid_argument, "tile_elements must be a multiple of {} up to {}, not {}",
         cut_alignment, largest_tile, options.tile_elements);
  }
  if (options.log_length > longest_log) {
    fail(ErrorCode::invalid_argument, "log_length must be at most {}, not {}", longest_log,
         options.log_length);
  }
  const std::uint64_t share =
      options.memory / staging_divisor / std::max<std::size_t>(options.paths.size(), 1);
  try {
    return aio::make_process_bound<store::TensorStore>(
        StoreOptions{own_paths(options), options.memory, options.durable, options.keep, options.io},
        std::clamp(share, least_staging, most_staging_per_drive));
  } catch (const store::SectionLoss& loss) {
    throw naming_owner(loss);
  }
}

}  // namespace

Context::Context(const SwapperOptions& options)
    : tensors(open_store(options)),
      volume(tensors->volume),
      engine(volume.engine),
      compacts(options.state == StateKind::compact),
      schedule(engine, layout),
      tile_elements_(options.tile_elements),
      log_length_(options.log_length) {}

void Context::sweep(std::size_t count, const std::function<const Tile&(std::size_t)>& tile_of,
                    const std::function<aio::Task(std::size_t)>& job) {
  layout.seal();
  aio::run_blocking(engine.workers.for_each(count, lanes_of(engine), [&](std::size_t index) {
    return naming_tile(layout, tile_of(index), job(index));
  }));
}

void Context::sweep(const std::vector<Tile*>& tiles, const std::function<aio::Task(Tile&)>& job) {
  sweep(
      tiles.size(), [&](std::size_t index) -> const Tile& { return *tiles[index]; },
      [&](std::size_t index) { return job(*tiles[index]); });
}

void Context::quiesce() {
  engine.operations.drain();
  tensors->check();
  for (const int gpu : gpus) engine.devices.pipeline(gpu).queue().synchronize();
}

unsigned Context::log_length(const Tile& tile) const {
  if (!tile.has_master || !layout.groups[tile.format.group].pure) return 1;
  if (log_length_ > 0) return log_length_;
  // The length that moves the fewest bytes; of two equal ones, the longer, which writes less.
  const auto traffic = [&](unsigned length) {
    const auto logged = static_cast<double>(tile.gradient_bytes(length - 1));
    return logged / 2 +
           (static_cast<double>(tile.state_arrays() * sizeof(float)) + logged) / length;
  };
  unsigned length = 1;
  while (length < longest_log && traffic(length + 1) <= traffic(length)) ++length;
  return length;
}

unsigned Context::staggered_log_room(const Tile& tile) {
  return stagger_.at(tile.state.memory ? 1 : 0)++ % log_length(tile);
}

/// The most that any job stages: a step, or a piece on its way from a GPU into a page.
std::uint64_t Context::workspace_bytes(const Tile& tile) const {
  const std::size_t gradients = std::max<std::size_t>(log_length(tile), tile.log.size() + 1);
  const std::uint64_t gradient = round_up(tile.gradient_bytes());
  const std::uint64_t weights = round_up(tile.weight_bytes());
  return std::max(round_up(tile.state_bytes()) + gradients * gradient + weights,
                  2 * std::max(gradient, weights));
}

void Context::widen_staging_for(const Parameter& added) {
  state_bytes_ += layout.empty_tile(added).state_bytes(added.count);
  const std::uint64_t wanted =
      std::min({state_bytes_ / state_per_staging, ample_staging_per_drive * volume.drives.count(),
                engine.pool.memory().size() / 4});
  engine.pool.widen_staging(round_down(wanted, 1_MiB));
}

std::uint32_t Context::tile_capacity(const Parameter& parameter) const {
  if (tile_elements_ > 0) return tile_elements_;
  // Enough tiles fit into staging to keep the disk and every worker busy. Small ones spend their
  // time on requests rather than on bytes, so of those a few will do.
  const auto fits = [this](std::uint64_t bytes) {
    const std::size_t tiles = 4 + (bytes > 512_KiB ? std::min(engine.workers.count(), 8U) : 0);
    return bytes * tiles <= engine.pool.staging_size();
  };
  Tile tile = layout.empty_tile(parameter);
  tile.count = largest_default_tile;
  while (tile.count > cut_alignment && !fits(workspace_bytes(tile))) tile.count /= 2;
  return tile.count;
}

void Context::cut_anew() {
  layout.seal();
  layout.tiles.clear();
  for (std::size_t index = 0; index < layout.parameters.size(); ++index) {
    Parameter& parameter = layout.parameters[index];
    if (index > 0 && parameter.partition != layout.parameters[index - 1].partition) layout.seal();
    parameter.segments.clear();
    require_room_for(parameter);
    layout.cut_into_tiles(index, tile_capacity(parameter));
  }
}

void Context::require_room_for(const Parameter& parameter) const {
  Tile tile = layout.empty_tile(parameter);
  tile.count = tile_capacity(parameter);
  require_room_for(tile);
}

void Context::require_room_for(const Tile& tile) const {
  const std::uint64_t needed = workspace_bytes(tile);
  if (needed <= engine.pool.staging_size()) return;
  const std::uint64_t budget = needed * (needed <= least_staging ? 2 : staging_divisor);
  fail(ErrorCode::budget_too_small,
       "a memory budget of {} is too small for tiles of {} elements; {}",
       format_size(engine.pool.memory().size()), tile.count,
       needed <= most_staging_per_drive ? "they need " + format_size(round_up(budget, 1_MiB))
                                        : "lower tile_elements or log_length");
}

}  // namespace swapline::optimizer
