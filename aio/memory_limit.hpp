#pragma once

#include <cstdint>

namespace swapline::aio {

/// Throws if `budget` cannot fit into the machine, or into this process's container or job. Pinning
/// or filling it would then call the out-of-memory killer rather than fail.
void require_room_for_budget(std::uint64_t budget);

}  // namespace swapline::aio
