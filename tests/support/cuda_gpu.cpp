#include <cuda_runtime_api.h>

#include <stdexcept>

#include "tests/support/gpu.hpp"

namespace swapline::testing {
namespace {

// In PTX, so that the tests need no CUDA compiler.
constexpr const char* kernels = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry stall(.param .u64 nanoseconds, .param .u64 crashes) {
  .reg .u64 span, now, end, flag;
  .reg .pred early, doomed;
  ld.param.u64 span, [nanoseconds];
  mov.u64 now, %globaltimer;
  add.u64 end, now, span;
again:
  mov.u64 now, %globaltimer;
  setp.lt.u64 early, now, end;
  @early bra again;
  ld.param.u64 flag, [crashes];
  setp.ne.u64 doomed, flag, 0;
  @doomed trap;
  ret;
}
)";

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

cudaStream_t stream_of(Place place) {
  require(cudaSetDevice(place.gpu));
  return static_cast<cudaStream_t>(place.stream);
}

cudaLibrary_t load_kernels() {
  cudaLibrary_t library = nullptr;
  require(cudaLibraryLoadData(&library, kernels, nullptr, nullptr, 0, nullptr, nullptr, 0));
  return library;
}

void launch(cudaLibrary_t library, Place place, std::uint64_t nanoseconds,
            bool then_crash = false) {
  cudaKernel_t kernel = nullptr;
  require(cudaLibraryGetKernel(&kernel, library, "stall"));
  std::uint64_t crashes = then_crash ? 1 : 0;
  std::array<void*, 2> arguments = {&nanoseconds, &crashes};
  require(cudaLaunchKernel(kernel, {1, 1, 1}, {1, 1, 1}, arguments.data(), 0, stream_of(place)));
}

class CudaGpu final : public Gpu {
 public:
  CudaGpu() { launch(library_, Place::cuda(), 0); }

  ~CudaGpu() override {
    for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
  }

  std::shared_ptr<aio::DeviceRuntime> runtime() override { return aio::cuda_runtime(); }

  Stream new_stream(int gpu) override {
    require(cudaSetDevice(gpu));
    require(cudaStreamCreateWithFlags(&streams_.emplace_back(), cudaStreamNonBlocking));
    return streams_.back();
  }

  void stall(Place place, std::chrono::milliseconds time) override {
    launch(library_, place, std::chrono::nanoseconds(time).count());
  }

  void copy(Place place, void* to, const void* from, std::size_t size) override {
    require(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_of(place)));
  }

  void synchronize(Place place) override { require(cudaStreamSynchronize(stream_of(place))); }

  void crash(Place place, std::chrono::milliseconds after) override {
    launch(library_, place, std::chrono::nanoseconds(after).count(), true);
  }

  void block_the_driver(Place place) override {
    launch(load_kernels(), place, 0);
    runtime()->allocate(place.gpu, 64_MiB).reset();
  }

  void capture(Place place, const std::function<void()>& body) override {
    require(cudaStreamBeginCapture(stream_of(place), cudaStreamCaptureModeGlobal));
    body();
    cudaGraph_t graph = nullptr;
    require(cudaStreamEndCapture(stream_of(place), &graph));
    cudaGraphDestroy(graph);
  }

 private:
  cudaLibrary_t library_ = load_kernels();
  std::vector<cudaStream_t> streams_;
};

}  // namespace

std::unique_ptr<Gpu> make_cuda_gpu() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return nullptr;
  return std::make_unique<CudaGpu>();
}

}  // namespace swapline::testing
