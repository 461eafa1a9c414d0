#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "swapline/io.hpp"
#include "swapline/stats.hpp"
#include "swapline/tensor.hpp"

namespace swapline {

struct ActivationOptions {
  std::vector<std::filesystem::path> paths;  // A private subdirectory of each is used.
  std::uint64_t memory = default_memory;
  IoOptions io{};
};

/// A saved tensor, wherever its data now is. The data goes when the last copy of this does.
struct SavedActivation {
  DType dtype = DType::f32;
  Shape shape{};
  Place place{};  // Where it came from.

  struct Ticket;
  std::shared_ptr<const Ticket> ticket{};
};

/// Keeps activations from the forward pass for the backward pass. The newest stay in memory while
/// there is room, and the oldest go to disk. From the first `load`, those on disk are read back
/// ahead of need, newest first. Thread-safe.
class ActivationOffload {
 public:
  explicit ActivationOffload(const ActivationOptions& options);

  /// The tensor's memory may be reused on return; on a GPU, by later work in its stream.
  SavedActivation save(const ConstTensorView& tensor);
  /// The same without waiting. The memory is free once `copied` is done.
  SavedActivation save(const ConstTensorView& tensor, Transfer& copied);

  /// `out` has the saved type and shape, and may be anywhere. A tensor can be loaded again.
  Transfer load(const SavedActivation& saved, const TensorView& out);

  Stats stats() const;

 private:
  friend struct SavedActivation::Ticket;
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace swapline
