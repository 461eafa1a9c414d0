#pragma once

#include <span>

#include "swapper/optimizer/layout.hpp"
#include "swapper/rules/codec.hpp"

namespace swapline::optimizer {

/// One step's input for one segment.
struct SegmentStep {
  const void* rule;
  const RuleScalars* scalars;
  const std::byte* gradient;
  float gradient_scale;
  std::byte* weights;
  float weight_scale;
  bool weights_are_current;  // If so they are compared with the master, and win.
  std::uint64_t seed = 0;    // For the rounding of compact state.
};

struct SegmentOutcome {
  bool adopted = false;  // Weights had been changed from outside.
  float largest = 0;     // The greatest finite master, for f8_e4m3 weights only.
};

/// The arithmetic on one tile that is in memory. It works in blocks that stay in the first-level
/// cache from the replay through the update to the rounding.
class TileArithmetic {
 public:
  /// `logs` holds the gradient of each log entry that has yet to be applied to `state`.
  TileArithmetic(const Tile& tile, const Group& group, std::byte* state,
                 std::span<const std::byte* const> logs);

  /// Call one of these two, once, for each segment.
  void replay(std::size_t segment) const;
  SegmentOutcome replay_and_update(std::size_t segment, const SegmentStep& step) const;

  void widen_weights(std::size_t segment, const std::byte* weights, float scale) const;
  void round_master(std::size_t segment, std::byte* weights, float scale) const;

  /// Part of a state array as fp32. A compact master also needs `weights`: those of the segment.
  void read_array(std::size_t array, const Touch& touch, const std::byte* weights,
                  float* out) const;
  void write_array(std::size_t array, const Touch& touch, const float* values) const;

 private:
  void update_compact(const Segment& span, const SegmentStep& step) const;
  rules::CompactField compact_field(std::size_t field, std::size_t offset) const;
  std::int8_t* corrections() const { return reinterpret_cast<std::int8_t*>(state_); }
  RuleBlock block_at(std::size_t offset, std::size_t count) const;
  void replay_block(std::size_t segment, std::size_t offset, RuleBlock& block,
                    float* scratch) const;
  const float* gradients_of(const std::byte* raw, std::size_t count, float scale,
                            float* scratch) const;

  const Tile& tile_;
  const Group& group_;
  RuleKernel::Loop* loop_;
  rules::Codec weights_;
  rules::Codec gradients_;
  float* state_;
  std::span<const std::byte* const> logs_;
};

/// Identifies a segment's weights, so that a checkpoint can tell whether it must save them.
std::uint64_t digest_of(const std::byte* weights, std::size_t bytes, float scale);

/// Adds the squares of a segment's gradient to `norm`.
void measure(const Tile& tile, const Segment& segment, const std::byte* gradient,
             GradientNorm& norm);

/// Sets a gradient to -0, to which adding any value gives exactly that value.
void clear_gradient(const Tile& tile, std::byte* gradient);

/// `sum += values`, or, if `sum` is known to be clear, a copy.
void accumulate(DType sum_type, std::byte* sum, bool is_clear, DType type, const std::byte* values,
                std::size_t count);

/// The scale for f8_e4m3 weights whose greatest magnitude is `largest`: `scale` while they neither
/// overflow nor waste most of the range, and otherwise a power of two that leaves room to grow.
float fitting_scale(float scale, float largest);

}  // namespace swapline::optimizer
