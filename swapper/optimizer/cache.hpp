#pragma once

#include <deque>
#include <functional>
#include <vector>

#include "swapper/optimizer/context.hpp"

namespace swapline::optimizer {

enum class PageKind { state, weights, gradient };

Page& page_of(Tile& tile, PageKind kind);
std::size_t page_bytes(const Tile& tile, PageKind kind);

/// Decides which pages stay in the pool.
///
/// A step sweeps every tile, so evicting the least recently used page would evict each one just
/// before its turn. Instead a page that has found room keeps it, and the rest always use the disk.
class Cache {
 public:
  explicit Cache(Context& context);

  /// Gives room to the state of as many of `tiles` as fit: the `leading` ones, which a waiting
  /// caller needs first, or else an even spread, so that work on cached tiles overlaps the others'
  /// I/O. Tiles that have long been idle give up theirs.
  void admit_state(const std::vector<Tile*>& tiles, std::uint64_t step, bool leading);
  /// Takes back the spares of these tiles, so that changes to other tiles cannot disturb them.
  void recall_spares(const std::vector<Tile*>& tiles);

  /// Changes part of a page, for each list of touches, which all lie in one tile. `source` holds
  /// the new values, and `apply` is given the page, a touch and its values on the host.
  using Apply = std::function<void(std::byte* page, const Touch& touch, const std::byte* values)>;
  void change(PageKind kind, const std::vector<std::vector<Touch>>& tiles,
              const ConstTensorView& source, const Apply& apply);

  /// Reads a page into `memory`, or sets that to what a blank page holds. Not for state.
  aio::Task load(Tile& tile, PageKind kind, std::byte* memory);

  /// Brings the disk up to date with the pages of these kinds.
  void flush(const std::vector<Tile*>& tiles, std::initializer_list<PageKind> kinds);

  /// Lets go of all memory, without writing.
  void forget();

 private:
  struct Occupant {
    Tile* tile;
    PageKind kind;
  };

  aio::Lease hold(std::size_t size);
  void take_spares();
  void recall_spare(const std::deque<Occupant>::iterator& occupant);
  void lend_spare(Tile& tile, PageKind kind);
  void evict_all(std::size_t wanted);
  aio::Task write(Tile& tile, PageKind kind, std::byte* memory);
  aio::Task flush_tile(Tile& tile, std::initializer_list<PageKind> kinds);
  aio::Task change_tile(PageKind kind, const std::vector<Touch>& touches,
                        const ConstTensorView& source, const Apply& apply);

  Context& context_;
  std::size_t left_for_tensors_ = 0;
  std::uint64_t last_eviction_ = 0;
  // A few buffers in which small pieces gather when the pool is full, so that a page is not
  // written once for each.
  std::vector<aio::Lease> spares_;
  std::deque<Occupant> occupants_;  // The pages that have a spare, least recently used first.
};

}  // namespace swapline::optimizer
