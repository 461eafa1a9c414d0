#include "swapper/store/piece_io.hpp"

#include <algorithm>
#include <cstring>

#include "aio/fail.hpp"
#include "swapper/store/checksum.hpp"
#include "swapper/store/runs.hpp"

namespace swapline::store {
namespace {

// Enough to cover a drive's latency. A demand may have to wait behind all of it.
constexpr std::uint64_t most_ahead = 32_MiB;

// While this many short writes are in flight, further small pieces wait and gather.
constexpr std::size_t most_short_writes = 2;

/// Where a piece goes in a run that has `used` bytes so far.
std::uint64_t packed_offset(std::uint64_t used, const Piece& piece) {
  return piece.size % block_bytes == 0 ? round_up(used) : used;
}

std::exception_ptr naming(const std::exception_ptr& error, const Piece& piece) {
  try {
    std::rethrow_exception(error);
  } catch (const Error& cause) {
    return std::make_exception_ptr(cause.concerning(*piece.id));
  } catch (...) {
    return error;
  }
}

}  // namespace

PieceIo::PieceIo(aio::Engine& engine, Drives& drives, Space* space)
    : engine_(engine), drives_(drives), space_(space), reads_(drives.count()) {}

aio::Task PieceIo::read(std::vector<Piece> pieces, Urgency urgency) {
  const auto position = [](const Piece& piece) { return piece.source->offset; };
  if (!std::ranges::is_sorted(pieces, {}, position)) std::ranges::sort(pieces, {}, position);
  aio::Join join(engine_.workers);
  join.expect(pieces.size());
  {
    const std::lock_guard lock(mutex_);
    for (Piece& piece : pieces) {
      piece.join = &join;
      Queue& queue = reads_[piece.source->drive];
      (urgency == Urgency::demand ? queue.demand : queue.ahead).push_back(piece);
    }
    for (Queue& queue : reads_) dispatch(queue);
  }
  co_await join;
}

aio::Task PieceIo::write(std::vector<Piece> pieces) {
  aio::Join join(engine_.workers);
  join.expect(pieces.size());
  {
    const std::lock_guard lock(mutex_);
    for (Piece& piece : pieces) {
      piece.join = &join;
      writes_.demand.push_back(piece);
      writes_.bytes_waiting += piece.size;
    }
    dispatch(writes_);
  }
  co_await join;
}

void PieceIo::dispatch(Queue& queue) {
  const bool writing = &queue == &writes_;
  const std::uint64_t window = engine_.pool.staging_size() / (writing ? 1 : drives_.count());
  while (queue.runs_in_flight < engine_.disk.depth()) {
    const bool is_ahead = queue.demand.empty();
    if (is_ahead && (queue.ahead.empty() || queue.bytes_in_flight >= most_ahead)) return;
    // A GPU's ring or a prefetch's memory is a window of its own. Reading ahead leaves half of the
    // staging to demands.
    const bool is_staged = !needs_no_staging((is_ahead ? queue.ahead : queue.demand).front());
    if (is_staged && queue.window_in_use >= (is_ahead ? window / 2 : window)) return;
    const bool would_be_short = writing && queue.bytes_waiting < piece_bytes / 4;
    if (would_be_short && queue.short_runs_in_flight >= most_short_writes) return;
    Run run = writing ? take_write_run(queue) : take_read_run(queue);
    run.is_short = would_be_short;
    queue.runs_in_flight += 1;
    queue.short_runs_in_flight += run.is_short ? 1 : 0;
    queue.bytes_in_flight += run.bytes;
    queue.window_in_use += run.in_place ? 0 : run.bytes;
    perform(queue, std::move(run)).start();
  }
}

bool PieceIo::needs_no_staging(const Piece& piece) const {
  const Extent* const source = piece.source;
  return engine_.reaches_directly(piece.memory, piece.size) &&
         (source == nullptr || (source->size == piece.size && source->offset % block_bytes == 0));
}

/// Adds `piece`, to lie `at` bytes into the run and `size` long, unless that makes it too large.
bool PieceIo::extend(Run& run, const Piece& piece, std::uint64_t at, std::uint64_t size) const {
  const bool is_first = run.pieces.empty();
  const bool in_place =
      needs_no_staging(piece) && (is_first || (run.in_place && at == run.bytes &&
                                               piece.memory == run.pieces.front().memory + at));
  if (!is_first && at + size > drives_.run_size(in_place)) return false;
  // A long run that needs no copy is not given one for the sake of a neighbour.
  if (run.in_place && !in_place && run.bytes >= piece_bytes) return false;
  run.pieces.push_back(piece);
  run.bytes = at + size;
  run.in_place = in_place;
  return true;
}

PieceIo::Run PieceIo::take_read_run(Queue& queue) const {
  std::deque<Piece>& waiting = queue.demand.empty() ? queue.ahead : queue.demand;
  const std::uint64_t start = round_down(waiting.front().source->offset);
  Run run;
  for (; !waiting.empty(); waiting.pop_front()) {
    const Location& next = *waiting.front().source;
    const std::uint64_t end = start + run.bytes;
    const bool is_near = next.offset >= end && next.offset - end <= largest_gap;
    if (!is_near || !extend(run, waiting.front(), next.offset - start, next.size)) break;
  }
  run.bytes = round_up(run.bytes);
  return run;
}

PieceIo::Run PieceIo::take_write_run(Queue& queue) const {
  // What waits is cut so that every drive gets some of it.
  const std::uint64_t enough = std::max(piece_bytes, queue.bytes_waiting / drives_.count());
  Run run;
  for (std::uint64_t taken = 0; !queue.demand.empty() && taken < enough; queue.demand.pop_front()) {
    const Piece& next = queue.demand.front();
    if (!extend(run, next, packed_offset(run.bytes, next), next.size)) break;
    queue.bytes_waiting -= next.size;
    taken += next.size;
  }
  run.backlog = queue.bytes_waiting;
  return run;
}

aio::Detached PieceIo::perform(Queue& queue, Run run) {
  co_await engine_.workers.enter();
  run.errors.resize(run.pieces.size());
  try {
    co_await (&queue == &writes_ ? write_run(run) : read_run(run));
  } catch (...) {
    std::ranges::fill(run.errors, std::current_exception());
  }
  {
    const std::lock_guard lock(mutex_);
    queue.runs_in_flight -= 1;
    queue.short_runs_in_flight -= run.is_short ? 1 : 0;
    queue.bytes_in_flight -= run.bytes;
    queue.window_in_use -= run.in_place ? 0 : run.bytes;
    dispatch(queue);
  }
  // Last, because the store may be closed as soon as its pieces are done.
  for (std::size_t index = 0; index < run.pieces.size(); ++index) {
    const Piece& piece = run.pieces[index];
    piece.join->arrive(run.errors[index] ? naming(run.errors[index], piece) : nullptr);
  }
}

aio::Task PieceIo::read_run(Run& run) {
  const Piece& first = run.pieces.front();
  const std::uint64_t start = round_down(first.source->offset);
  const aio::Lease staging = co_await engine_.pool.stage(run.in_place ? 0 : run.bytes);
  const std::span blocks(run.in_place ? first.memory : staging.data(), run.bytes);
  co_await drives_.transfer(Direction::read, first.source->drive, start, blocks,
                            start + run.bytes - run.pieces.back().source->end());
  for (std::size_t index = 0; index < run.pieces.size(); ++index) {
    const Piece& piece = run.pieces[index];
    const std::byte* data = blocks.data() + (piece.source->offset - start);
    try {
      drives_.verify(*piece.source, data);
      if (!run.in_place) engine_.disk.unstage(piece.memory, data + piece.skip, piece.size);
    } catch (const Error&) {
      run.errors[index] = std::current_exception();
    }
  }
}

aio::Task PieceIo::write_run(Run& run) {
  for (std::span<const Piece> left = run.pieces; !left.empty();) {
    std::uint64_t size = 0;
    for (const Piece& piece : left) size = packed_offset(size, piece) + piece.size;
    Reservation place = space_->reserve(size, left.front().size, run.backlog);
    std::size_t fitting = 0;
    for (std::uint64_t used = 0; fitting < left.size(); ++fitting) {
      used = packed_offset(used, left[fitting]) + left[fitting].size;
      if (used > place.size()) break;
    }
    co_await write_packed(left.first(fitting), run.in_place, place);
    left = left.subspan(fitting);
  }
}

aio::Task PieceIo::write_packed(std::span<const Piece> pieces, bool in_place, Reservation& place) {
  const aio::Lease staging = co_await engine_.pool.stage(in_place ? 0 : place.size());
  std::byte* const memory = in_place ? pieces.front().memory : staging.data();

  std::vector<std::pair<std::uint64_t, std::uint64_t>> offsets_and_checksums;
  offsets_and_checksums.reserve(pieces.size());
  std::uint64_t used = 0;
  for (const Piece& piece : pieces) {
    const std::uint64_t offset = packed_offset(used, piece);
    if (!in_place) {
      std::memset(memory + used, 0, offset - used);
      engine_.disk.stage(memory + offset, piece.memory, piece.size);
    }
    // The original is now in the cache, which the copy may not be.
    offsets_and_checksums.emplace_back(offset, checksum_of(piece.memory, piece.size));
    used = offset + piece.size;
  }
  const std::span blocks(memory, round_up(used));
  std::ranges::fill(blocks.subspan(used), std::byte{0});
  co_await drives_.transfer(Direction::write, place.drive(), place.offset(), blocks);
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const auto [offset, checksum] = offsets_and_checksums[index];
    *pieces[index].written = place.keep(offset, pieces[index].size, checksum);
  }
}

}  // namespace swapline::store
