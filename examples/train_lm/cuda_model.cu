#include <cublas_v2.h>
#include <cuda_bf16.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

#include "network.hpp"

namespace train_lm {

void require(cudaError_t status, const std::string& call) {
  if (status != cudaSuccess)
    throw std::runtime_error(call + " failed: " + cudaGetErrorString(status));
}

void require(cublasStatus_t status, const std::string& call) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw std::runtime_error(call + " failed with status " + std::to_string(status));
}

/// Loaded when first needed, so that the same program also starts where there is no cuBLAS.
template <class Function>
Function* cublas(const char* name) {
  static void* const library =
      ::dlopen(("libcublas.so." + std::to_string(CUBLAS_VER_MAJOR)).c_str(), RTLD_NOW);
  void* const address = library != nullptr ? ::dlsym(library, name) : nullptr;
  if (address == nullptr)
    throw std::runtime_error(std::string("cannot load cuBLAS: ") + ::dlerror());
  return reinterpret_cast<Function*>(address);
}

template <class Function>
__global__ void run_kernel(std::size_t rows, std::size_t columns, Function function) {
  const std::size_t index = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < rows * columns) function(index / columns, index % columns);
}

class CudaMath {
 public:
  explicit CudaMath(int gpu) : gpu_(gpu) {
    require(cudaSetDevice(gpu), "cudaSetDevice");
    // Not blocking, so that the driver's copies run beside it.
    cudaStream_t stream = nullptr;
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
    stream_ = {stream, cudaStreamDestroy};
    cublasHandle_t handle = nullptr;
    require(cublas<decltype(cublasCreate_v2)>("cublasCreate_v2")(&handle), "cublasCreate");
    handle_ = {handle, cublas<decltype(cublasDestroy_v2)>("cublasDestroy_v2")};
    require(cublas<decltype(cublasSetStream_v2)>("cublasSetStream_v2")(handle, stream),
            "cublasSetStream");
    sgemm_ = cublas<decltype(cublasSgemm_v2)>("cublasSgemm_v2");
  }

  swapline::Place place() const { return swapline::Place::cuda(gpu_, stream_.get()); }

  static std::shared_ptr<void> allocate(std::size_t bytes) {
    void* memory = nullptr;
    require(cudaMalloc(&memory, bytes), "cudaMalloc");
    return {memory, cudaFree};
  }

  void copy(void* to, const void* from, std::size_t bytes) const {
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "cudaMemcpyAsync");
    require(cudaStreamSynchronize(stream_.get()), "work on the GPU");
  }

  template <class Function>
  void for_each(std::size_t rows, std::size_t columns, Function function) const {
    constexpr unsigned threads = 256;
    run_kernel<<<(rows * columns + threads - 1) / threads, threads, 0, stream_.get()>>>(
        rows, columns, function);
    require(cudaGetLastError(), "a kernel's launch");
  }

  void widen(const swapline::ConstTensorView& from, float* to) const {
    const auto* values = static_cast<const __nv_bfloat16*>(from.data);
    for_each(from.count(), 1, [=] __device__(std::size_t at, std::size_t) {
      to[at] = __bfloat162float(values[at]);
    });
  }

  void narrow(const float* from, const swapline::TensorView& to) const {
    auto* const values = static_cast<__nv_bfloat16*>(to.data);
    for_each(to.count(), 1, [=] __device__(std::size_t at, std::size_t) {
      values[at] = __float2bfloat16_rn(from[at]);
    });
  }

  /// cuBLAS sees each matrix transposed, so it gets them in the other order.
  void multiply(Operand left, Operand right, kernels::Matrix result, float keep) const {
    const auto size = [](std::size_t value) { return static_cast<int>(value); };
    const auto order = [](Operand one) { return one.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    const float one = 1;
    require(sgemm_(handle_.get(), order(right), order(left), size(result.columns),
                   size(result.rows), size(left.columns()), &one, right.matrix.data,
                   size(right.matrix.columns), left.matrix.data, size(left.matrix.columns), &keep,
                   result.data, size(result.columns)),
            "cublasSgemm");
  }

 private:
  int gpu_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<cublasContext> handle_;
  decltype(cublasSgemm_v2)* sgemm_ = nullptr;
};

std::unique_ptr<Model> cuda_model(Dimensions dimensions, unsigned local_rank) {
  int gpus = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&gpus); status != cudaSuccess) {
    throw std::runtime_error(std::string("--device cuda finds no GPU: ") +
                             cudaGetErrorString(status));
  }
  return std::make_unique<Network<CudaMath>>(dimensions, static_cast<int>(local_rank) % gpus);
}

}  // namespace train_lm
