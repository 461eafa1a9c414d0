#include "aio/fail.hpp"
#include "swapline/collectives.hpp"

namespace swapline::zero3 {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the other definition keeps it.
std::shared_ptr<Collectives> nccl_ranks(std::shared_ptr<Collectives> /*host*/, int /*gpu*/) {
  fail(ErrorCode::unavailable, "this Swapline was built without CUDA or without nccl.h");
}

}  // namespace swapline::zero3
