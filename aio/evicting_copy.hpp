#pragma once

#include <cstddef>

namespace swapline::aio {

/// A memcpy that leaves neither side in the CPU's caches. A drive that is itself a CPU, as a
/// virtual one is, must take each line of a buffer back from whichever cache still holds it before
/// it can refill that buffer. Short copies, and all on a CPU without AVX-512, are ordinary ones.
void evicting_copy(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace swapline::aio
