#include "zero3/shard.hpp"

#include <algorithm>

namespace swapline::zero3 {
namespace {

/// Initialises part of a parameter through a small fp32 buffer.
void initialize_piece(const ParameterSpec& spec, std::uint64_t first, const TensorView& piece) {
  constexpr std::uint64_t stride = 1U << 18U;
  std::vector<float> values;
  for (std::uint64_t at = 0; at < piece.count(); at += stride) {
    values.assign(std::min(stride, piece.count() - at), 0);
    spec.initialize(first + at, values);
    if (spec.scale != 1) {
      for (float& value : values) value /= spec.scale;
    }
    convert(view_of(values),
            Pointer{static_cast<std::byte*>(piece.data)}.view(piece.dtype, at, values.size()));
  }
}

}  // namespace

Shard::Shard(const Partition& partition, OptimizerSwapper& swapper, const Memory& memory,
             std::optional<Place> home, DType gradient_type, unsigned rank)
    : partition_(partition),
      swapper_(swapper),
      memory_(memory),
      weights_(home ? memory.allocate(*home, bytes_of(partition.dtype, partition.own.count))
                    : Buffer()),
      id_(add_members(!home, gradient_type, rank)) {
  if (!weights_.place.on_host())
    memory_.zero(weights_, bytes_of(partition.dtype, partition.own.count));
}

/// Every rank registers every member, if only as an empty slice, so that all have the same IDs.
SwapId Shard::add_members(bool stored, DType gradient_type, unsigned rank) const {
  std::vector<FlatMember> members;
  for (const Member& member : partition_.members) {
    const Range own = member.range.within(partition_.own);
    const std::uint64_t start = own.count > 0 ? own.first - partition_.own.first : 0;
    members.push_back({weights_.view(partition_.dtype, stored ? 0 : start, own.count),
                       member.spec->name, member.spec->shape, own.first - member.range.first,
                       gradient_type, member.spec->scale});
  }
  return swapper_.add_flat_partition(partition_.group, members, rank);
}

void Shard::fill(const Member& member, const Source& source) {
  const Range own = member.range.within(partition_.own);
  const std::uint64_t skipped = own.first - member.range.first;
  if (weights_.data == nullptr) {
    return swapper_.initialize(
        member.spec->name,
        [&](std::uint64_t first, const TensorView& piece) { source(skipped + first, piece); });
  }
  const DType dtype = partition_.dtype;
  const std::uint64_t stride =
      weights_.place.on_host() ? own.count : std::min<std::uint64_t>(own.count, 1U << 22U);
  std::vector<std::byte> staging(weights_.place.on_host() ? 0 : bytes_of(dtype, stride));
  for (std::uint64_t at = 0; at < own.count; at += stride) {
    const std::uint64_t count = std::min(stride, own.count - at);
    const Pointer home = weights_ + bytes_of(dtype, own.first - partition_.own.first + at);
    const Pointer piece = staging.empty() ? home : Pointer{staging.data()};
    source(skipped + at, piece.view(dtype, 0, count));
    if (!staging.empty()) memory_.copy(home, piece, bytes_of(dtype, count));
  }
}

void Shard::initialize() {
  for (const Member& member : partition_.members) {
    if (!member.spec->initialize) continue;
    fill(member, [&](std::uint64_t first, const TensorView& piece) {
      initialize_piece(*member.spec, first, piece);
    });
  }
}

Pointer Shard::weights() const {
  swapper_.wait_for(id_);
  return weights_;
}

void Shard::copy_weights(Pointer to) const {
  if (weights_.data != nullptr)
    return memory_.copy(to, weights(), bytes_of(partition_.dtype, partition_.own.count));
  swapper_.read_weights(id_, to.view(partition_.dtype, 0, partition_.own.count)).wait();
}

void Shard::add_gradient(Range range, const TensorView& values, std::span<const char> present) {
  const Pointer start{static_cast<std::byte*>(values.data), values.place};
  // Neighbours go in one call, so that the tiles which they share are visited once.
  for (auto first = present.begin();
       (first = std::find(first, present.end(), 1)) != present.end();) {
    const auto last = std::find(first, present.end(), 0);
    const std::uint64_t from = partition_.members[first - present.begin()].range.first;
    const Range run =
        range.within({from, partition_.members[last - present.begin() - 1].range.end() - from});
    if (run.count > 0) {
      swapper_.accumulate_gradient(id_,
                                   start.view(values.dtype, run.first - range.first, run.count),
                                   run.first - partition_.own.first);
    }
    first = last;
  }
}

}  // namespace swapline::zero3
