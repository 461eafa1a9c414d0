#pragma once

#include <functional>
#include <vector>

#include "swapper/optimizer/arithmetic.hpp"
#include "swapper/optimizer/cache.hpp"

namespace swapline::optimizer {

using SegmentFilter = std::function<bool(const Parameter&)>;

/// One tile's arrays on the host, for the length of one job: the cached pages, the caller's own
/// memory, or staging.
class Workspace {
 public:
  struct Needs {
    bool state = false;
    bool gradient = false;      // An array for the whole tile's gradient.
    bool weights = false;       // A place on the host for each segment's weights.
    bool weight_array = false;  // An array for the whole tile's, even if they are on the host.
  };

  Workspace(Context& context, Cache& cache, Tile& tile)
      : context_(context), cache_(cache), tile_(tile) {}

  /// Takes all of its staging at once, so that jobs cannot wait for each other.
  aio::Task acquire(Needs needs);

  /// Reads the snapshot and the log, unless they are cached. `arithmetic` replays the log.
  aio::Task read_state();
  /// Gives a blank tile its first state, from weights that have been fetched.
  void start_state();
  /// Acquires, and makes the state current, whether it is cached, on disk or blank.
  aio::Task open_state(Needs needs);
  TileArithmetic arithmetic() const;

  /// Brings the chosen parameters' weights to the host, or takes them back. Stored weights move as
  /// a whole, and are written into `place` if that is reserved.
  aio::Task fetch_weights(SegmentFilter wanted);
  aio::Task return_weights(SegmentFilter wanted, store::Reservation place = {});

  /// Copies lent gradients into the array: those on a GPU, and with `all` the rest too.
  aio::Task gather_gradients(bool all);

  Parameter& parameter(std::size_t segment) const {
    return context_.layout.parameters[tile_.segments[segment].parameter];
  }
  std::byte* state() const { return state_; }
  std::byte* gradient_array() const { return gradient_; }
  std::byte* weight_array() const { return weights_; }
  std::byte* weights_of(std::size_t segment) const;
  const std::byte* gradient_of(std::size_t segment) const;
  std::uint64_t digest_of(std::size_t segment, const std::byte* weights) const;

 private:
  using CopyOf = std::function<aio::Copy(std::size_t segment)>;
  aio::Task copy_gpu_segments(SegmentFilter wanted, CopyOf copy_of);
  std::byte* own_weights(std::size_t segment) const;
  const std::byte* lent_gradient(std::size_t segment) const;

  Context& context_;
  Cache& cache_;
  Tile& tile_;
  aio::Lease staging_;
  std::byte* state_ = nullptr;
  std::vector<std::byte*> logs_;
  std::byte* gradient_ = nullptr;
  std::byte* weights_ = nullptr;
};

inline bool every_parameter(const Parameter& /*parameter*/) { return true; }

}  // namespace swapline::optimizer
