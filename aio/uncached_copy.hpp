#pragma once

#include <cstddef>

namespace swapline::aio {

// A drive that is itself a CPU, as a virtual one is, must fetch each line of a buffer from
// whichever cache holds it, which is slower than from memory. These copies keep buffers out of the
// caches. Short copies, and all that are not on x86-64, are ordinary ones.

/// A memcpy that leaves `to` in no cache.
void streaming_copy(std::byte* to, const std::byte* from, std::size_t size);

/// A memcpy that leaves neither side in a cache.
void evicting_copy(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace swapline::aio
