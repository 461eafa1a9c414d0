#include "aio/device/runtime.hpp"
#include "aio/fail.hpp"

namespace swapline::aio {

std::shared_ptr<DeviceRuntime> cuda_runtime() {
  fail(ErrorCode::unavailable, "this build has no CUDA support, as it found no CUDA toolkit");
}

}  // namespace swapline::aio
