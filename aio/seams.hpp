#pragma once

#include <functional>
#include <memory>

#include "aio/backends/backend.hpp"
#include "aio/device/runtime.hpp"

namespace swapline::aio {

/// Stand-ins for the operating system and the GPU. Either may be empty.
struct Seams {
  std::function<std::unique_ptr<Backend>(std::unique_ptr<Backend>, const BackendSetup&)>
      wrap_backend{};
  std::shared_ptr<DeviceRuntime> devices{};
};

}  // namespace swapline::aio
