#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "swapline/tensor.hpp"

namespace swapline::python {

namespace nb = nanobind;

/// A Python array's memory, and what keeps it alive. Destroy it with the GIL held.
struct Array {
  TensorView view;
  nb::object owner;
};

enum class Use {
  source,  // Copied first if it is not contiguous.
  target,  // Must be contiguous and writable.
};

/// Takes anything with DLPack or the buffer protocol. On a GPU, the view's stream is one whose
/// work so far includes the producer's.
Array import_array(nb::handle object, Use use);

/// The same for parameters and gradients, which are never lazily negated or conjugated. It reuses
/// the memory of `array`.
void import_array(nb::handle object, Use use, Array& array);

}  // namespace swapline::python
