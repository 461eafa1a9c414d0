#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "swapper/store/space.hpp"

namespace swapline::store {

/// Host memory, and the extent that it is read from or is to become.
struct Piece {
  std::byte* memory;
  std::size_t size;
  const std::string* id;           // For errors.
  const Extent* source = nullptr;  // A read takes `size` bytes of this,
  std::size_t skip = 0;            // starting here.
  ExtentRef* written = nullptr;    // A write leaves its extent here.
  aio::Join* join = nullptr;
};

enum class Urgency { demand, ahead };

/// Gathers pieces, from any number of calls, into runs that each take one large request. Pieces
/// that are written together are packed together, so they can be read together. Thread-safe.
class PieceIo {
 public:
  /// A reader passes no `space`, and does not write.
  PieceIo(aio::Engine& engine, Drives& drives, Space* space);

  aio::Task read(std::vector<Piece> pieces, Urgency urgency = Urgency::demand);
  aio::Task write(std::vector<Piece> pieces);

 private:
  struct Queue {
    std::deque<Piece> demand;
    std::deque<Piece> ahead;
    std::uint64_t bytes_waiting = 0;
    std::uint64_t bytes_in_flight = 0;
    std::uint64_t window_in_use = 0;  // Those of them that are staged.
    std::size_t runs_in_flight = 0;
    std::size_t short_runs_in_flight = 0;
  };

  struct Run {
    std::vector<Piece> pieces;
    std::uint64_t bytes = 0;    // Its span on disk.
    std::uint64_t backlog = 0;  // Bytes queued behind it.
    bool in_place = false;      // Its memory is in the pool, and lies just as on disk.
    bool is_short = false;      // More would have fitted.
    std::vector<std::exception_ptr> errors{};
  };

  void dispatch(Queue& queue);
  bool needs_no_staging(const Piece& piece) const;
  bool extend(Run& run, const Piece& piece, std::uint64_t at, std::uint64_t size) const;
  Run take_read_run(Queue& queue) const;
  Run take_write_run(Queue& queue) const;
  aio::Detached perform(Queue& queue, Run run);
  aio::Task read_run(Run& run);
  aio::Task write_run(Run& run);
  aio::Task write_packed(std::span<const Piece> pieces, bool in_place, Reservation& place);

  aio::Engine& engine_;
  Drives& drives_;
  Space* space_;
  std::mutex mutex_;
  std::vector<Queue> reads_;  // One for each drive, so that all of them stay busy.
  Queue writes_;              // A drive is chosen as late as possible.
};

}  // namespace swapline::store
