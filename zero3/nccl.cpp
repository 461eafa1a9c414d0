#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>

#include <thread>

#include "aio/device/runtime.hpp"
#include "aio/fail.hpp"
#include "swapline/collectives.hpp"

namespace swapline::zero3 {
namespace {

/// Loaded when first needed, so that one binary also runs where there is no NCCL.
struct Library {
  template <class Function>
  Function* find(const char* name) const {
    void* const address = handle != nullptr ? ::dlsym(handle, name) : nullptr;
    if (address == nullptr) fail(ErrorCode::unavailable, "cannot load NCCL: {}", ::dlerror());
    return reinterpret_cast<Function*>(address);
  }

  void* handle = ::dlopen("libnccl.so.2", RTLD_NOW);
#define SWAPLINE_NCCL(member, name) \
  decltype(&(name)) member = find<decltype(name)>(#name)  // NOLINT
  SWAPLINE_NCCL(error_text, ncclGetErrorString);
  SWAPLINE_NCCL(unique_id, ncclGetUniqueId);
  SWAPLINE_NCCL(join, ncclCommInitRank);
  SWAPLINE_NCCL(leave, ncclCommAbort);
  SWAPLINE_NCCL(late_error, ncclCommGetAsyncError);
  SWAPLINE_NCCL(all_gather, ncclAllGather);
  SWAPLINE_NCCL(reduce_scatter, ncclReduceScatter);
#undef SWAPLINE_NCCL
};

const Library& nccl() {
  static const Library library;
  return library;
}

void require(ncclResult_t status, const char* call) {
  if (status != ncclSuccess)
    fail(ErrorCode::device, "{} failed: {}", call, nccl().error_text(status));
}

void require(cudaError_t status, const char* call) {
  if (status != cudaSuccess)
    fail(ErrorCode::device, "{} failed: {}", call, cudaGetErrorString(status));
}

ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::f32) return ncclFloat32;
  return dtype == DType::f16 ? ncclFloat16 : ncclBfloat16;
}

class NcclRanks final : public Collectives {
 public:
  NcclRanks(std::shared_ptr<Collectives> host, int gpu) : host_(std::move(host)), gpu_(gpu) {
    require(cudaSetDevice(gpu_), "cudaSetDevice");
    cudaStream_t stream = nullptr;
    require(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
    stream_ = {stream, cudaStreamDestroy};
    ncclUniqueId id{};
    if (rank() == 0) require(nccl().unique_id(&id), "ncclGetUniqueId");
    exchange({id.internal, sizeof id.internal}).front().copy(id.internal, sizeof id.internal);
    ncclComm_t world = nullptr;
    require(nccl().join(&world, static_cast<int>(count()), id, static_cast<int>(rank())),
            "ncclCommInitRank");
    world_ = {world, nccl().leave};  // Nothing is pending then, and aborting waits for no peer.
  }

  unsigned rank() const override { return host_->rank(); }
  unsigned count() const override { return host_->count(); }
  Place place() const override { return Place::cuda(gpu_); }
  std::vector<std::string> exchange(const std::string& own) override {
    return host_->exchange(own);
  }

  void all_gather(const TensorView& parts) override {
    require(cudaSetDevice(gpu_), "cudaSetDevice");
    require(nccl().all_gather(own_part(parts), parts.data, parts.bytes() / count(), ncclUint8,
                              world_.get(), stream_.get()),
            "ncclAllGather");
    finish();
  }

  void reduce_scatter(const TensorView& parts) override {
    require(cudaSetDevice(gpu_), "cudaSetDevice");
    require(nccl().reduce_scatter(parts.data, own_part(parts), parts.count() / count(),
                                  nccl_type(parts.dtype), ncclSum, world_.get(), stream_.get()),
            "ncclReduceScatter");
    finish();
  }

 private:
  void* own_part(const TensorView& parts) const {
    return static_cast<std::byte*>(parts.data) + parts.bytes() / count() * rank();
  }

  /// Polls, since a stream whose peer has died never ends.
  void finish() const {
    cudaError_t status = cudaSuccess;
    while ((status = cudaStreamQuery(stream_.get())) == cudaErrorNotReady) {
      ncclResult_t late = ncclSuccess;
      require(nccl().late_error(world_.get(), &late), "ncclCommGetAsyncError");
      require(late, "a collective");
      std::this_thread::yield();
    }
    require(status, "a collective");
  }

  std::shared_ptr<Collectives> host_;
  int gpu_;
  std::shared_ptr<CUstream_st> stream_;
  std::shared_ptr<ncclComm> world_;
};

}  // namespace

std::shared_ptr<Collectives> nccl_ranks(std::shared_ptr<Collectives> host, int gpu) {
  if (const int gpus = aio::cuda_runtime()->count(); gpu < 0 || gpu >= gpus) {
    fail(ErrorCode::unavailable, "there is no GPU {}; this machine has {}", gpu, gpus);
  }
  return std::make_shared<NcclRanks>(std::move(host), gpu);
}

}  // namespace swapline::zero3
