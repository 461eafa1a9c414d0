#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "aio/device/runtime.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {

/// What an application does with its GPUs. Streams live as long as this does.
class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual std::shared_ptr<aio::DeviceRuntime> runtime() = 0;
  virtual Stream new_stream(int gpu) = 0;
  /// Enqueues a kernel that takes this long.
  virtual void stall(Place place, std::chrono::milliseconds time) = 0;
  virtual void copy(Place place, void* to, const void* from, std::size_t size) = 0;
  virtual void synchronize(Place place) = 0;
  /// Enqueues a kernel that faults, which ruins the GPU for this process.
  virtual void crash(Place place, std::chrono::milliseconds after) = 0;
  /// Makes calls that lock the driver until every stream has drained.
  virtual void block_the_driver(Place place) = 0;
  /// Runs `body` while the stream captures a graph. Throws if that spoils the capture.
  virtual void capture(Place place, const std::function<void()>& body) = 0;
};

/// Four GPUs made of threads. Their memory cannot be touched from the host.
std::unique_ptr<Gpu> make_simulated_gpu();
/// Null if there is none.
std::unique_ptr<Gpu> make_cuda_gpu();

/// Runs each test on the simulated GPUs, and on real ones if there are any.
class EachGpu : public ::testing::TestWithParam<std::string> {
 protected:
  struct Array {
    std::shared_ptr<std::byte> memory;
    TensorView view;
  };

  void SetUp() override;
  IoOptions io() const;

  Array upload(const void* data, DType dtype, std::uint64_t count, int index = 0);
  Array upload(const Bytes& bytes, int index = 0) {
    return upload(bytes.data(), DType::u8, bytes.size(), index);
  }
  Bytes download(const Array& array);

  std::unique_ptr<Gpu> gpu;
  TempDir dir;
};

inline auto all_gpus() { return ::testing::Values("simulated", "cuda"); }

}  // namespace swapline::testing
