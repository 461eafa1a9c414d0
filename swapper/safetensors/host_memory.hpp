#pragma once

#include <span>
#include <vector>

#include "swapline/safetensors.hpp"

namespace swapline::safetensors {

/// Untouched memory for tensors, end to end on huge pages: faults on small ones would cost more
/// than the reads that fill them. Each tensor gives its pages back as soon as it is dropped.
std::vector<HostTensor> allocate_on_host(std::span<const TensorInfo> tensors);

}  // namespace swapline::safetensors
