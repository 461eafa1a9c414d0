#include "zero3/reducer.hpp"

#include <algorithm>

#include "aio/alignment.hpp"
#include "zero3/messages.hpp"

namespace swapline::zero3 {

Reducer::Reducer(Rank& rank) : rank_(rank), dtype_(rank.options.dtype) {
  for (Buffer& slot : slots_)
    slot = rank.memory.allocate(rank.options.device, rank.plan.largest_buffer(dtype_));
  if (rank.is_alone()) return;
  constexpr std::uint64_t unit = 1024;
  capacity_ = std::max(
      unit, round_down(rank.options.bucket_bytes / bytes_of(dtype_, rank.plan.ranks), unit));
  bucket_ = rank.memory.allocate(rank.wire(), bytes_of(dtype_, capacity_ * rank.plan.ranks));
}

void Reducer::begin(const std::vector<std::size_t>& layers, bool update) {
  entries_.clear();
  present_.clear();
  used_ = left_ = 0;
  uses_left_.assign(update ? rank_.plan.partitions.size() : 0, 0);
  for (const std::size_t layer : layers) {
    for (const std::size_t index : rank_.plan.layers[layer].partitions) {
      if (rank_.plan.partitions[index].trainable) left_ += rank_.plan.partitions[index].stretch;
      if (update) ++uses_left_[index];
    }
  }
}

std::vector<TensorView> Reducer::views(std::size_t layer, std::size_t slot) const {
  const Usage& usage = rank_.plan.layers[layer];
  const std::vector<std::size_t> offsets = rank_.plan.offsets(layer, dtype_);
  std::vector<TensorView> views;
  for (const Usage::Position position : usage.parameters) {
    const Member& member = rank_.plan.member(layer, position);
    const Pointer at = slots_.at(slot) + offsets[position.partition];
    views.push_back(
        {member.spec->trainable ? at.data + bytes_of(dtype_, member.range.first) : nullptr, dtype_,
         member.spec->shape, rank_.options.device});
  }
  return views;
}

void Reducer::reduce(std::size_t layer, std::size_t slot, const std::vector<char>& present) {
  const Usage& usage = rank_.plan.layers[layer];
  const std::vector<std::size_t> offsets = rank_.plan.offsets(layer, dtype_);
  std::vector<std::vector<char>> flags;
  for (const std::size_t index : usage.partitions)
    flags.emplace_back(rank_.plan.partitions[index].members.size());
  for (std::size_t at = 0; at < present.size(); ++at)
    flags[usage.parameters[at].partition][usage.parameters[at].member] = present[at];

  for (std::size_t at = 0; at < usage.partitions.size(); ++at) {
    const std::size_t index = usage.partitions[at];
    const Partition& partition = rank_.plan.partitions[index];
    if (!partition.trainable) continue;
    const bool is_final = !uses_left_.empty() && --uses_left_[index] == 0;
    const Pointer gradient = slots_.at(slot) + offsets[at];
    if (rank_.is_alone()) {
      rank_.shards[index].add_gradient(partition.own, gradient.view(dtype_, 0, partition.count),
                                       flags[at]);
      if (is_final) rank_.swapper.start_update(rank_.shards[index].id());
    } else {
      add_to_buckets(index, gradient, flags[at], is_final);
    }
  }
}

void Reducer::add_to_buckets(std::size_t index, Pointer gradient, const std::vector<char>& present,
                             bool is_final) {
  const Partition& partition = rank_.plan.partitions[index];
  for (std::size_t member = 0; member < present.size(); ++member) {
    const Range range = partition.members[member].range;
    if (present[member] == 0)
      rank_.memory.zero(gradient + bytes_of(dtype_, range.first), bytes_of(dtype_, range.count));
  }
  for (Range piece; piece.end() < partition.stretch;) {
    const std::uint64_t part = std::min(capacity_, left_);
    piece = {piece.end(), std::min(partition.stretch - piece.end(), part - used_)};
    for (unsigned to = 0; to < rank_.plan.ranks; ++to) {
      rank_.memory.copy(bucket_ + bytes_of(dtype_, to * part + used_),
                        gradient + bytes_of(dtype_, to * partition.stretch + piece.first),
                        bytes_of(dtype_, piece.count));
    }
    entries_.push_back(
        {index, piece, used_, present_.size(), is_final && piece.end() == partition.stretch});
    present_.append_range(present);
    used_ += piece.count;
    if (used_ == part) flush();
  }
}

void Reducer::flush() {
  const unsigned own = rank_.peers.rank();
  combine(rank_.peers, std::span(present_), std::bit_or());
  rank_.peers.reduce_scatter(bucket_.view(dtype_, 0, used_ * rank_.plan.ranks));
  for (const Entry& entry : entries_) {
    const Partition& partition = rank_.plan.partitions[entry.partition];
    Shard& shard = rank_.shards[entry.partition];
    const Range range =
        partition.own.within({own * partition.stretch + entry.piece.first, entry.piece.count});
    shard.add_gradient(range, bucket_.view(dtype_, own * used_ + entry.offset, range.count),
                       std::span(present_).subspan(entry.flags, partition.members.size()));
    if (entry.is_final) rank_.swapper.start_update(shard.id());
  }
  entries_.clear();
  present_.clear();
  left_ -= std::exchange(used_, 0);
}

}  // namespace swapline::zero3
