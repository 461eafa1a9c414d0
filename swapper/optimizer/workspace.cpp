#include "swapper/optimizer/workspace.hpp"

#include <algorithm>
#include <cstring>

namespace swapline::optimizer {

aio::Task Workspace::acquire(Needs needs) {
  const auto on_gpu = [this](const Segment& segment) {
    return !context_.layout.parameters[segment.parameter].place.on_host();
  };
  const bool weight_array =
      needs.weight_array ||
      (needs.weights && (tile_.format.stored ||
                         (!context_.gpus.empty() && std::ranges::any_of(tile_.segments, on_gpu))));
  logs_.resize(needs.state && !tile_.state.loaded ? tile_.log.size() : 0);

  std::vector<std::pair<std::byte**, std::size_t>> staged;
  std::size_t total = 0;
  const auto place = [&](std::byte*& array, const aio::Lease& cached, std::size_t size) {
    array = cached.data();
    if (cached) return;
    staged.emplace_back(&array, total);
    total += round_up(size);
  };
  if (needs.state) place(state_, tile_.state.memory, tile_.state_bytes());
  for (std::byte*& log : logs_) place(log, {}, tile_.gradient_bytes());
  if (needs.gradient) place(gradient_, tile_.gradient.memory, tile_.gradient_bytes());
  if (weight_array) place(weights_, tile_.weights.memory, tile_.weight_bytes());

  staging_ = co_await context_.engine.pool.stage(total);
  for (const auto& [array, offset] : staged) *array = staging_.data() + offset;
}

aio::Task Workspace::read_state() {
  if (tile_.state.loaded || !tile_.state.extent) co_return;
  store::Drives& drives = context_.volume.drives;
  aio::Join join(context_.engine.workers);
  join.start(drives.read(tile_.state.extent, state_));
  for (std::size_t index = 0; index < logs_.size(); ++index) {
    join.start(drives.read(tile_.log[index].gradient, logs_[index]));
  }
  co_await join;
}

void Workspace::start_state() {
  if (tile_.state_bytes() > 0) std::memset(state_, 0, tile_.state_bytes());
  if (!tile_.has_master) return;
  const TileArithmetic work = arithmetic();
  for (std::size_t index = 0; index < tile_.segments.size(); ++index) {
    work.widen_weights(index, weights_of(index), parameter(index).scale);
    if (context_.is_durable()) tile_.segments[index].digest = digest_of(index, weights_of(index));
  }
}

aio::Task Workspace::open_state(Needs needs) {
  const bool blank = tile_.state.is_blank();
  needs.state = true;
  needs.weights |= blank;
  co_await acquire(needs);
  if (blank) {
    co_await fetch_weights(every_parameter);
    start_state();
    co_return;
  }
  co_await read_state();
  const TileArithmetic work = arithmetic();
  for (std::size_t index = 0; index < tile_.segments.size(); ++index) work.replay(index);
}

TileArithmetic Workspace::arithmetic() const {
  return {tile_, context_.layout.groups[tile_.format.group], state_, {logs_.data(), logs_.size()}};
}

aio::Task Workspace::copy_gpu_segments(SegmentFilter wanted, CopyOf copy_of) {
  for (const int gpu : context_.gpus) {
    std::vector<aio::Copy> copies;
    for (std::size_t index = 0; index < tile_.segments.size(); ++index) {
      if (parameter(index).place.gpu == gpu && wanted(parameter(index)))
        copies.push_back(copy_of(index));
    }
    if (!copies.empty()) co_await context_.engine.devices.pipeline(gpu).copy(std::move(copies));
  }
}

aio::Task Workspace::fetch_weights(SegmentFilter wanted) {
  if (tile_.format.stored) {
    if (!tile_.weights.loaded) co_await cache_.load(tile_, PageKind::weights, weights_);
    co_return;
  }
  const CopyOf download = [this](std::size_t index) {
    return aio::Copy{weights_of(index), own_weights(index),
                     tile_.weight_bytes(tile_.segments[index].count)};
  };
  co_await copy_gpu_segments(std::move(wanted), download);
}

aio::Task Workspace::return_weights(SegmentFilter wanted, store::Reservation place) {
  Page& page = tile_.weights;
  if (!tile_.format.stored) {
    const CopyOf upload = [this](std::size_t index) {
      return aio::Copy{own_weights(index), weights_of(index),
                       tile_.weight_bytes(tile_.segments[index].count)};
    };
    co_await copy_gpu_segments(std::move(wanted), upload);
  } else if (page.memory) {
    page.loaded = true;
    page.dirty = true;
  } else {
    store::Space& space = context_.volume.space;
    if (!place) place = space.reserve(tile_.weight_bytes());
    co_await space.write(std::move(place), weights_, tile_.weight_bytes(), page.extent);
  }
}

aio::Task Workspace::gather_gradients(bool all) {
  const CopyOf gather = [this](std::size_t index) {
    const Segment& segment = tile_.segments[index];
    return aio::Copy{gradient_ + tile_.gradient_bytes(segment.offset), lent_gradient(index),
                     tile_.gradient_bytes(segment.count)};
  };
  const SegmentFilter is_lent = [](const Parameter& one) { return one.lent_gradient != nullptr; };
  co_await copy_gpu_segments(is_lent, gather);
  for (std::size_t index = 0; all && index < tile_.segments.size(); ++index) {
    if (!is_lent(parameter(index)) || !parameter(index).place.on_host()) continue;
    const aio::Copy copy = gather(index);
    std::memcpy(copy.to, copy.from, copy.size);
  }
}

std::byte* Workspace::own_weights(std::size_t segment) const {
  return parameter(segment).weights + tile_.weight_bytes(tile_.segments[segment].first);
}

const std::byte* Workspace::lent_gradient(std::size_t segment) const {
  return parameter(segment).lent_gradient + tile_.gradient_bytes(tile_.segments[segment].first);
}

std::byte* Workspace::weights_of(std::size_t segment) const {
  if (!tile_.format.stored && parameter(segment).place.on_host()) return own_weights(segment);
  return weights_ + tile_.weight_bytes(tile_.segments[segment].offset);
}

const std::byte* Workspace::gradient_of(std::size_t segment) const {
  const Parameter& owner = parameter(segment);
  if (owner.lent_gradient != nullptr && owner.place.on_host()) return lent_gradient(segment);
  return gradient_ + tile_.gradient_bytes(tile_.segments[segment].offset);
}

std::uint64_t Workspace::digest_of(std::size_t segment, const std::byte* weights) const {
  return optimizer::digest_of(weights, tile_.weight_bytes(tile_.segments[segment].count),
                              parameter(segment).scale);
}

}  // namespace swapline::optimizer
