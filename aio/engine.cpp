#include "aio/engine.hpp"

#include <algorithm>
#include <cstring>

#include "aio/fail.hpp"
#include "aio/seams.hpp"

namespace swapline::aio {
namespace {

constexpr unsigned most_threads = 256;
constexpr unsigned deepest_queue = 4096;

/// Checks the settings, before anything is built from them, and returns the number of workers.
unsigned checked_worker_count(std::uint64_t memory, const IoOptions& options) {
  if (memory < minimum_memory) {
    fail(ErrorCode::budget_too_small, "a memory budget of {} is too small; the least is {}",
         format_size(memory), format_size(minimum_memory));
  }
  if (options.queue_depth == 0 || options.queue_depth > deepest_queue) {
    fail(ErrorCode::invalid_argument, "queue_depth must be from 1 to {}, not {}", deepest_queue,
         options.queue_depth);
  }
  if (options.threads > most_threads) {
    fail(ErrorCode::invalid_argument, "threads must be at most {}, not {}", most_threads,
         options.threads);
  }
  return options.threads > 0 ? options.threads : default_thread_count();
}

Task copy_some(std::span<const Copy> copies) {
  const trace::Span span("memory copy");
  for (const Copy& copy : copies) std::memcpy(copy.to, copy.from, copy.size);
  co_return;
}

}  // namespace

void Movement::add(Place place, Slice slice) {
  if (place.on_host()) place = Place::host();
  auto portion = std::ranges::find(portions, place, &Portion::place);
  if (portion == portions.end()) portion = portions.insert(portion, Portion{place, {}});
  portion->slices.push_back(slice);
}

void Movement::add_whole(Place place, const void* data, std::size_t size, std::size_t tag) {
  for (std::size_t at = 0; at < size; at += largest_slice) {
    add(place, {as_source(data) + at, std::min(largest_slice, size - at), tag + at});
  }
}

Engine::Engine(std::uint64_t memory, std::uint64_t staging, const IoOptions& options)
    : tracing(options.trace),
      workers("swapline-work", checked_worker_count(memory, options)),
      pool(memory, staging, workers),
      disk(options, pool.memory(), workers),
      devices(options.seams ? options.seams->devices : nullptr, pool, workers) {}

void Engine::admit(Place place, const void* data, std::size_t size) {
  devices.check_memory(place, data, size);
  if (place.on_host() || size == 0) return;
  // Caches and prefetches keep half. Without them, a little is left for other passing needs.
  const std::size_t holding = pool.holding_size();
  const std::size_t left =
      evictors_.empty() ? std::max(holding / 4, 2 * largest_slice) : holding / 2;
  const std::size_t room = holding - std::min(holding, left);
  devices.prepare_ring(place.gpu, room,
                       [this](std::size_t bytes) { return hold_making_room(bytes); });
}

Transfer Engine::start(Movement movement, const std::shared_ptr<Operation>& operation) {
  return operations.launch(run(std::move(movement), operation), operation);
}

Task Engine::run(Movement movement, std::shared_ptr<Operation> operation) {
  Join join(workers);
  bool gpus_can_wait = true;
  for (Movement::Portion& portion : movement.portions) {
    std::shared_ptr<DeviceEvent> event;
    if (portion.place.on_host()) {
      join.start(movement.step(std::move(portion.slices)));
    } else {
      event =
          devices.ready_to_start(portion.place.gpu)
              .start(movement.direction, portion.place.stream, portion.slices, movement.step, join);
    }
    gpus_can_wait = gpus_can_wait && event;
    if (event) operation->events.push_back(std::move(event));
  }
  if (!gpus_can_wait) operation->events.clear();

  std::exception_ptr error;
  try {
    co_await join;
  } catch (...) {
    error = std::current_exception();
  }
  // What the callbacks hold is let go before the outcome is known, so that it can be reused.
  movement.step = nullptr;
  if (movement.finish) std::exchange(movement.finish, nullptr)(!error);
  if (error) std::rethrow_exception(error);
}

Lease Engine::hold_making_room(std::size_t size) {
  Lease lease = pool.hold(size);
  for (const auto& evict : evictors_) {
    if (lease || size > pool.holding_size()) break;
    evict(size);
    lease = pool.hold(size);
  }
  return lease;
}

void Engine::add_evictor(std::function<void(std::size_t)> evict) {
  evictors_.push_back(std::move(evict));
}

bool Engine::reaches_directly(const std::byte* data, std::size_t size) const {
  return pool.contains(data) && is_aligned(data) && size % block_bytes == 0;
}

std::size_t Engine::run_size() const {
  // Each request costs something, and each leaves a gap in the drive's queue while it is refilled.
  const std::size_t staging = pool.staging_size();
  const std::size_t size = std::max(std::min<std::size_t>(staging / 6, 2_MiB), staging / 16);
  return std::clamp(round_down(size, largest_slice), largest_slice, DiskQueue::largest_request);
}

std::size_t Engine::run_size(const File& file, bool in_place) const {
  // A worker's own copy should fit its core's cache, and a small window should occupy every core.
  if (file.route() == Route::workers) return largest_slice;
  return in_place ? DiskQueue::largest_request : run_size();
}

IoReport Engine::report() {
  IoReport report = disk.report();
  if (devices.in_use()) report.capabilities.push_back(devices.probe());
  if (const auto traced = tracing.capability()) report.capabilities.push_back(*traced);
  return report;
}

Task copy_in_parallel(Workers& workers, std::vector<Copy> copies) {
  std::vector<std::span<const Copy>> shares;
  std::size_t first = 0;
  std::size_t bytes = 0;
  for (std::size_t index = 0; index < copies.size(); ++index) {
    bytes += copies[index].size;
    if (bytes < largest_slice && index + 1 < copies.size()) continue;
    shares.push_back(std::span(copies).subspan(first, index + 1 - first));
    first = index + 1;
    bytes = 0;
  }
  const auto job = [&shares](std::size_t index) { return copy_some(shares[index]); };
  co_await workers.for_each(shares.size(), workers.count(), job);
}

}  // namespace swapline::aio
