#include "zero3/gatherer.hpp"

namespace swapline::zero3 {

Gatherer::Gatherer(Rank& rank)
    : rank_(rank),
      uses_shards_(rank.is_alone() &&
                   rank.options.weights ==
                       (rank.options.device.on_host() ? Placement::host : Placement::device)) {
  if (uses_shards_) return;
  const std::size_t size = rank.plan.largest_buffer();
  for (Slot& slot : slots_) slot.buffer = rank.memory.allocate(rank.options.device, size);
  if (rank.wire().gpu != rank.options.device.gpu) wire_ = rank.memory.allocate(rank.wire(), size);
}

Pointer Gatherer::gather_partition(std::size_t index, Pointer room) {
  const Partition& partition = rank_.plan.partitions[index];
  const Pointer parts = wire_.data != nullptr ? wire_ : room;
  rank_.shards[index].copy_weights(
      parts + bytes_of(partition.dtype, rank_.peers.rank() * partition.stretch));
  if (!rank_.is_alone() && partition.count > 0) {
    rank_.peers.all_gather(parts.view(partition.dtype, 0, partition.stretch * rank_.plan.ranks));
  }
  if (wire_.data != nullptr)
    rank_.memory.copy(room, parts, bytes_of(partition.dtype, partition.count));
  return room;
}

void Gatherer::gather(std::size_t layer, std::size_t slot) {
  auto& [buffer, gathered] = slots_.at(slot);
  const Usage& usage = rank_.plan.layers[layer];
  const std::vector<std::size_t> offsets = rank_.plan.offsets(layer);
  std::vector<Pointer> wholes;
  for (const std::size_t index : usage.partitions) {
    wholes.push_back(uses_shards_ ? rank_.shards[index].weights()
                                  : gather_partition(index, buffer + offsets[wholes.size()]));
  }
  gathered = {};
  for (const Usage::Position position : usage.parameters) {
    const Member& member = rank_.plan.member(layer, position);
    const DType dtype = rank_.plan.partitions[usage.partitions[position.partition]].dtype;
    gathered.weights.push_back(
        {wholes[position.partition].data + bytes_of(dtype, member.range.first), dtype,
         member.spec->shape, rank_.options.device});
    gathered.scales.push_back(dtype == DType::f8_e4m3 ? rank_.swapper.scale(member.spec->name) : 1);
  }
}

}  // namespace swapline::zero3
