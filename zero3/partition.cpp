#include "zero3/partition.hpp"

#include <algorithm>

namespace swapline::zero3 {
namespace {

/// Initialises part of a parameter through a small fp32 buffer.
void fill(const ParameterSpec& spec, std::uint64_t first, const TensorView& piece) {
  constexpr std::uint64_t stride = 1U << 18U;
  std::vector<float> values;
  for (std::uint64_t at = 0; at < piece.count(); at += stride) {
    values.assign(std::min(stride, piece.count() - at), 0);
    spec.initialize(first + at, values);
    convert(view_of(values), {static_cast<std::byte*>(piece.data) + bytes_of(piece.dtype, at),
                              piece.dtype,
                              {values.size()}});
  }
}

}  // namespace

Partition::Partition(OptimizerSwapper& swapper, const Layer& layer, DType dtype,
                     Placement placement)
    : swapper_(&swapper), dtype_(dtype), on_host_(placement == Placement::host) {
  for (const ParameterSpec& spec : layer.parameters) {
    shapes_.push_back(spec.shape);
    count_ += count_of(spec.shape);
  }
  if (on_host_) weights_.resize(bytes());
  std::vector<FlatMember> members;
  for (const TensorView& view : views_into(on_host_ ? weights_.data() : nullptr)) {
    members.push_back({view, layer.parameters[members.size()].name});
  }
  if (!members.empty()) id_ = swapper.add_flat_partition(layer.group, members);
}

void Partition::initialize(const Layer& layer) {
  const std::vector<TensorView> views = views_into(weights_.data());
  for (std::size_t index = 0; index < views.size(); ++index) {
    const ParameterSpec& spec = layer.parameters[index];
    if (!spec.initialize) continue;
    if (on_host_) {
      fill(spec, 0, views[index]);
    } else {
      swapper_->initialize(spec.name, [&](std::uint64_t first, const TensorView& piece) {
        fill(spec, first, piece);
      });
    }
  }
}

std::byte* Partition::gather(std::vector<std::byte>& buffer, Transfer& arrived) {
  if (on_host_ || !id_) return weights_.data();
  buffer.resize(std::max(buffer.size(), bytes()));
  arrived = swapper_->read_weights(*id_, {buffer.data(), dtype_, {count_}});
  return buffer.data();
}

void Partition::add_gradient(const std::byte* flat) {
  if (id_) swapper_->accumulate_gradient(*id_, {flat, dtype_, {count_}});
}

std::vector<TensorView> Partition::views_into(std::byte* flat) const {
  std::vector<TensorView> views;
  for (const Shape& shape : shapes_) {
    views.push_back({flat, dtype_, shape});
    if (flat != nullptr) flat += views.back().bytes();
  }
  return views;
}

}  // namespace swapline::zero3
