#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include "aio/device/runtime.hpp"
#include "aio/fail.hpp"
#include "aio/fork.hpp"

namespace swapline::aio {
namespace {

void require(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  fail(ErrorCode::device, "{} failed: {}", call, cudaGetErrorString(status));
}

void require(CUresult status, const char* call) {
  require(static_cast<cudaError_t>(status), call);  // The two enumerations share their numbers.
}

/// A driver function, found through the runtime so that nothing links against the driver.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned cuda_12 = 12000;
  void* address = nullptr;
  require(cudaGetDriverEntryPointByVersion(name, &address, cuda_12, cudaEnableDefault, nullptr),
          name);
  if (address == nullptr) fail(ErrorCode::unavailable, "the CUDA driver lacks {}", name);
  return reinterpret_cast<Function*>(address);
}

struct Driver {
  decltype(cuCtxGetCurrent)* get_context =
      driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context =
      driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(cuStreamWaitValue32)* wait_value =
      driver_function<decltype(cuStreamWaitValue32)>("cuStreamWaitValue32");
  decltype(cuStreamWriteValue32)* write_value =
      driver_function<decltype(cuStreamWriteValue32)>("cuStreamWriteValue32");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

/// Makes a GPU current for a while. It restores the context rather than the device number, since
/// going back to a thread's default device would create a context on GPU 0. Meanwhile this thread's
/// calls do not spoil a graph that another is capturing.
class OnGpu {
 public:
  explicit OnGpu(int gpu) {
    driver_.get_context(&saved_);
    cudaSetDevice(gpu);  // A failure here fails the next call too.
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  }
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu() {
    cudaThreadExchangeStreamCaptureMode(&capture_mode_);
    driver_.set_context(saved_);
  }

 private:
  const Driver& driver_ = driver();
  CUcontext saved_ = nullptr;
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
};

/// Owns a CUDA resource. A forked child, where CUDA is unusable, does not release it.
template <class Resource, class Release>
std::shared_ptr<Resource> owned(int gpu, Resource* resource, Release release) {
  return {resource, [gpu, release, home = HomeProcess()](Resource* doomed) {
            if (!home.is_current()) return;
            const OnGpu current(gpu);
            release(doomed);
          }};
}

/// Events that are free to be recorded again. They are reused rather than destroyed, since the last
/// reference to one may go on a worker, which must not wait for the driver.
struct SpareEvents {
  std::mutex mutex;
  std::vector<std::shared_ptr<CUevent_st>> events;
};

class CudaEvent final : public DeviceEvent {
 public:
  CudaEvent(int gpu, std::shared_ptr<SpareEvents> spares, cudaStream_t stream)
      : gpu_(gpu), spares_(std::move(spares)), event_(take_spare()) {
    if (!event_) {
      cudaEvent_t created = nullptr;
      require(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "cudaEventCreate");
      event_ = owned(gpu_, created, cudaEventDestroy);
    }
    require(cudaEventRecord(event_.get(), stream), "cudaEventRecord");
  }

  ~CudaEvent() override {
    if (!home_.is_current()) return;
    const std::lock_guard lock(spares_->mutex);
    spares_->events.push_back(std::move(event_));
  }

  void order_before(Stream stream) override {
    const OnGpu current(gpu_);
    require(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), event_.get(), 0),
            "cudaStreamWaitEvent");
  }

 private:
  std::shared_ptr<CUevent_st> take_spare() {
    const std::lock_guard lock(spares_->mutex);
    if (spares_->events.empty()) return nullptr;
    std::shared_ptr<CUevent_st> spare = std::move(spares_->events.back());
    spares_->events.pop_back();
    return spare;
  }

  HomeProcess home_;
  int gpu_;
  std::shared_ptr<SpareEvents> spares_;
  std::shared_ptr<CUevent_st> event_;
};

class CudaQueue final : public DeviceQueue {
 public:
  explicit CudaQueue(int gpu) : gpu_(gpu) {
    const OnGpu current(gpu_);
    void* memory = nullptr;
    require(cudaHostAlloc(&memory, flag_count * sizeof(Flag), cudaHostAllocMapped),
            "cudaHostAlloc");
    flags_ = owned(gpu_, static_cast<Flag*>(memory), cudaFreeHost);
    std::uninitialized_value_construct_n(flags_.get(), flag_count);
    cudaStream_t stream = nullptr;
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
    stream_ = owned(gpu_, stream, [](cudaStream_t doomed) {
      cudaStreamSynchronize(doomed);
      cudaStreamDestroy(doomed);
    });
  }

  std::span<Flag> flags() override { return {flags_.get(), flag_count}; }

  Stream stream() override { return stream_.get(); }
  std::size_t capacity() override { return 768; }  // A stream takes about 1024.

  void wait_until(const Flag& flag, std::uint32_t value) override {
    const OnGpu current(gpu_);
    require(driver().wait_value(stream_.get(), address_of(flag), value, CU_STREAM_WAIT_VALUE_GEQ),
            "cuStreamWaitValue32");
  }

  void copy(void* to, const void* from, std::size_t size) override {
    const OnGpu current(gpu_);
    require(cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream_.get()), "cudaMemcpyAsync");
  }

  void signal(Flag& flag, std::uint32_t value) override {
    const OnGpu current(gpu_);
    require(driver().write_value(stream_.get(), address_of(flag), value, 0),
            "cuStreamWriteValue32");
  }

  std::shared_ptr<DeviceEvent> mark(Stream stream) override {
    const OnGpu current(gpu_);
    return std::make_shared<CudaEvent>(gpu_, spare_events_, static_cast<cudaStream_t>(stream));
  }

  void check() override {
    const OnGpu current(gpu_);
    const cudaError_t status = cudaStreamQuery(stream_.get());
    if (status != cudaErrorNotReady) require(status, "work on the GPU");
  }

  void synchronize() override {
    const OnGpu current(gpu_);
    require(cudaDeviceSynchronize(), "work on the GPU");
  }

  bool owns(const void* address) override {
    const OnGpu current(gpu_);
    cudaPointerAttributes attributes{};
    require(cudaPointerGetAttributes(&attributes, address), "cudaPointerGetAttributes");
    return attributes.type == cudaMemoryTypeManaged ||
           (attributes.type == cudaMemoryTypeDevice && attributes.device == gpu_);
  }

  bool is_capturing(Stream stream) override {
    const OnGpu current(gpu_);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    require(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
            "cudaStreamIsCapturing");
    return status != cudaStreamCaptureStatusNone;
  }

 private:
  // Under unified addressing, memory from cudaHostAlloc has the same address on the GPU.
  static CUdeviceptr address_of(const Flag& flag) { return reinterpret_cast<CUdeviceptr>(&flag); }

  int gpu_;
  std::shared_ptr<SpareEvents> spare_events_ = std::make_shared<SpareEvents>();
  std::shared_ptr<Flag> flags_;
  std::shared_ptr<CUstream_st> stream_;
};

class CudaRuntime final : public DeviceRuntime {
 public:
  int count() override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver) {
      fail(ErrorCode::unavailable, "there is no NVIDIA driver, or none new enough for CUDA {}",
           CUDART_VERSION / 1000);
    }
    if (status != cudaSuccess) fail(ErrorCode::unavailable, "{}", cudaGetErrorString(status));
    return count;
  }

  std::string describe(int gpu) override {
    cudaDeviceProp properties{};
    require(cudaGetDeviceProperties(&properties, gpu), "cudaGetDeviceProperties");
    return properties.name;
  }

  std::unique_ptr<DeviceQueue> open(int gpu) override { return std::make_unique<CudaQueue>(gpu); }

  std::shared_ptr<void> pin(int gpu, std::span<std::byte> memory) override {
    const OnGpu current(gpu);
    require(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterPortable),
            "cudaHostRegister");
    return owned(gpu, memory.data(), cudaHostUnregister);
  }

  std::shared_ptr<std::byte> allocate(int gpu, std::size_t size) override {
    const OnGpu current(gpu);
    void* memory = nullptr;
    require(cudaMalloc(&memory, size), "cudaMalloc");
    return owned(gpu, static_cast<std::byte*>(memory), cudaFree);
  }

  void copy_now(int gpu, void* to, const void* from, std::size_t size) override {
    const OnGpu current(gpu);
    require(cudaMemcpy(to, from, size, cudaMemcpyDefault), "cudaMemcpy");
    require(cudaStreamSynchronize(nullptr), "cudaMemcpy");
  }

  void finish(Place place) override {
    const OnGpu current(place.gpu);
    require(cudaStreamSynchronize(static_cast<cudaStream_t>(place.stream)), "work on the GPU");
  }
};

}  // namespace

std::shared_ptr<DeviceRuntime> cuda_runtime() { return std::make_shared<CudaRuntime>(); }

}  // namespace swapline::aio
