#include "swapper/optimizer/arithmetic.hpp"

#include <algorithm>
#include <cstring>

#include "swapper/rules/formats.hpp"
#include "swapper/rules/vector_target.hpp"
#include "swapper/store/checksum.hpp"

namespace swapline::optimizer {
namespace {

constexpr std::size_t block_elements = 256;

struct alignas(64) Scratch : std::array<float, block_elements> {};

}  // namespace

TileArithmetic::TileArithmetic(const Tile& tile, const Group& group, std::byte* state,
                               std::span<const std::byte* const> logs)
    : tile_(tile),
      group_(group),
      loop_(group.kernel != nullptr ? rules::for_this_cpu(group.kernel->loops) : nullptr),
      weights_(rules::codec_of(tile.format.weights)),
      gradients_(rules::codec_of(tile.format.gradient)),
      state_(reinterpret_cast<float*>(state)),
      logs_(logs) {}

RuleBlock TileArithmetic::block_at(std::size_t offset, std::size_t count) const {
  RuleBlock block{count, state_ + offset, nullptr, {}};

  for (std::size_t field = 0; field < tile_.field_count; ++field) {
    block.state[field] = state_ + (tile_.first_field() + field) * tile_.count + offset;
  }
  return block;
}

const float* TileArithmetic::gradients_of(const std::byte* raw, std::size_t count, float scale,
                                          float* scratch) const {
  if (tile_.format.gradient == DType::f32 && scale == 1) return reinterpret_cast<const float*>(raw);
  gradients_.decode(raw, scratch, count, scale);
  return scratch;
}

void TileArithmetic::replay_block(std::size_t segment, std::size_t offset, RuleBlock& block,
                                  float* scratch) const {
  for (std::size_t index = 0; index < logs_.size(); ++index) {
    const LogEntry& entry = tile_.log[index];
    if (!entry.scalars[segment]) continue;
    block.gradients = gradients_of(logs_[index] + offset * gradients_.element_bytes, block.count,
                                   entry.gradient_scale, scratch);
    loop_(nullptr, *entry.scalars[segment], block);
  }
}

void TileArithmetic::replay(std::size_t segment) const {
  if (logs_.empty()) return;
  const Segment& span = tile_.segments[segment];
  Scratch scratch;
  for (std::size_t at = 0; at < span.count; at += block_elements) {
    RuleBlock block = block_at(span.offset + at, std::min(block_elements, span.count - at));
    replay_block(segment, span.offset + at, block, scratch.data());
  }
}

SegmentOutcome TileArithmetic::replay_and_update(std::size_t segment,
                                                 const SegmentStep& step) const {
  const Segment& span = tile_.segments[segment];
  SegmentOutcome outcome;
  if (tile_.format.compact) {
    update_compact(span, step);
    return outcome;
  }
  Scratch scratch;
  for (std::size_t at = 0; at < span.count; at += block_elements) {
    RuleBlock block = block_at(span.offset + at, std::min(block_elements, span.count - at));
    std::byte* const live = step.weights + at * weights_.element_bytes;
    const std::byte* const gradient = step.gradient + at * gradients_.element_bytes;
    replay_block(segment, span.offset + at, block, scratch.data());
    if (!tile_.has_master) {
      block.weights = reinterpret_cast<float*>(live);
    } else if (step.weights_are_current) {
      outcome.adopted |= weights_.adopt(live, block.weights, block.count, step.weight_scale);
    }
    block.gradients = gradients_of(gradient, block.count, step.gradient_scale, scratch.data());
    loop_(step.rule, *step.scalars, block);
    if (tile_.has_master) weights_.encode(block.weights, live, block.count, step.weight_scale);
    if (tile_.format.weights == DType::f8_e4m3) {
      outcome.largest =
          std::max(outcome.largest, rules::largest_finite(block.weights, block.count));
    }
  }
  return outcome;
}

rules::CompactField TileArithmetic::compact_field(std::size_t field, std::size_t offset) const {
  auto* const codes = reinterpret_cast<std::uint8_t*>(state_);
  auto* const ranges =
      reinterpret_cast<rules::GroupRange*>(codes + tile_.state_arrays() * tile_.count);
  return {codes + (tile_.first_field() + field) * tile_.count + offset,
          ranges + (field * tile_.count + offset) / rules::compact_group,
          rules::is_sum_of_squares(group_.fields[field])};
}

void TileArithmetic::update_compact(const Segment& span, const SegmentStep& step) const {
  Scratch master;
  Scratch gradients;
  std::array<Scratch, most_rule_fields> values;
  std::array<rules::CompactField, most_rule_fields> fields{};
  RuleBlock block{0, master.data(), nullptr, {}};
  for (std::size_t field = 0; field < tile_.field_count; ++field) {
    fields[field] = compact_field(field, span.offset);
    block.state[field] = values[field].data();
  }
  for (std::size_t at = 0; at < span.count; at += block_elements) {
    block.count = std::min(block_elements, span.count - at);
    const std::size_t groups = divide_up(block.count, rules::compact_group);
    std::byte* const live = step.weights + at * weights_.element_bytes;
    std::int8_t* const correction = corrections() + span.offset + at;
    const auto noise = [&](std::size_t array) {
      return rules::Noise(step.seed + array, span.first + at);
    };

    if (tile_.has_correction()) {
      rules::join_master(live, correction, master.data(), block.count);
    } else {
      block.weights = reinterpret_cast<float*>(live);
    }
    for (std::size_t field = 0; field < tile_.field_count; ++field) {
      rules::expand(fields[field].from(at), block.state[field], groups);
    }
    block.gradients = gradients_of(step.gradient + at * gradients_.element_bytes, block.count,
                                   step.gradient_scale, gradients.data());
    loop_(step.rule, *step.scalars, block);
    for (std::size_t field = 0; field < tile_.field_count; ++field) {
      rules::compress(block.state[field], fields[field].from(at), groups, noise(field + 1));
    }
    if (tile_.has_correction())
      rules::split_master(master.data(), live, correction, block.count, noise(0));
  }
}

void TileArithmetic::read_array(std::size_t array, const Touch& touch, const std::byte* weights,
                                float* out) const {
  if (!tile_.format.compact) {
    std::copy_n(state_ + array * tile_.count + touch.offset(), touch.count, out);
  } else if (array < tile_.first_field()) {
    rules::join_master(weights + tile_.weight_bytes(touch.skip), corrections() + touch.offset(),
                       out, touch.count);
  } else {
    rules::read_elements(compact_field(array - tile_.first_field(), 0), touch.offset(),
                         {out, touch.count});
  }
}

void TileArithmetic::write_array(std::size_t array, const Touch& touch, const float* values) const {
  if (!tile_.format.compact) {
    std::copy_n(values, touch.count, state_ + array * tile_.count + touch.offset());
  } else if (array < tile_.first_field()) {
    rules::correct_towards({values, touch.count}, corrections() + touch.offset());
  } else {
    rules::write_elements({values, touch.count}, compact_field(array - tile_.first_field(), 0),
                          touch.offset());
  }
}

void TileArithmetic::widen_weights(std::size_t segment, const std::byte* weights,
                                   float scale) const {
  const Segment& span = tile_.segments[segment];
  weights_.decode(weights, state_ + span.offset, span.count, scale);
}

void TileArithmetic::round_master(std::size_t segment, std::byte* weights, float scale) const {
  const Segment& span = tile_.segments[segment];
  weights_.encode(state_ + span.offset, weights, span.count, scale);
}

std::uint64_t digest_of(const std::byte* weights, std::size_t bytes, float scale) {
  return store::checksum_of(weights, bytes) + std::bit_cast<std::uint32_t>(scale);
}

void measure(const Tile& tile, const Segment& segment, const std::byte* gradient,
             GradientNorm& norm) {
  const rules::Codec codec = rules::codec_of(tile.format.gradient);
  for (std::uint32_t at = 0; at < segment.count; at += cut_alignment) {
    norm.squares.add(codec.sum_squares(gradient + at * codec.element_bytes,
                                       std::min(cut_alignment, segment.count - at)));
  }
  if (!norm.squares.is_finite() && !norm.non_finite_parameter) {
    norm.non_finite_parameter = segment.parameter;
  }
}

void clear_gradient(const Tile& tile, std::byte* gradient) {
  if (tile.format.gradient == DType::f32) {
    std::fill_n(reinterpret_cast<float*>(gradient), tile.count, -0.0F);
  } else {
    std::fill_n(reinterpret_cast<std::uint16_t*>(gradient), tile.count, 0x8000);
  }
}

void accumulate(DType sum_type, std::byte* sum, bool is_clear, DType type, const std::byte* values,
                std::size_t count) {
  if (is_clear && type == sum_type) {
    std::memcpy(sum, values, bytes_of(type, count));
    return;
  }
  const rules::Codec from = rules::codec_of(type);
  const rules::Codec to = rules::codec_of(sum_type);
  Scratch scratch;
  for (std::size_t at = 0; at < count; at += block_elements) {
    const std::size_t size = std::min(block_elements, count - at);
    from.decode(values + at * from.element_bytes, scratch.data(), size, 1);
    to.add_to(scratch.data(), sum + at * to.element_bytes, size);
  }
}

float fitting_scale(float scale, float largest) {
  const float used = largest / scale;
  if (largest == 0 || (used <= rules::largest_e4m3 && used >= rules::largest_e4m3 / 16))
    return scale;
  // The largest weight then encodes to between 128 and 256.
  return std::ldexp(1.0F, std::max(std::ilogb(largest) - 7, -100));
}

}  // namespace swapline::optimizer
