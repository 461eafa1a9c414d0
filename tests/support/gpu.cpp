#include "tests/support/gpu.hpp"

#include "aio/seams.hpp"

namespace swapline::testing {

#ifndef SWAPLINE_WITH_CUDA
std::unique_ptr<Gpu> make_cuda_gpu() { return nullptr; }
#endif

void EachGpu::SetUp() {
  gpu = GetParam() == "cuda" ? make_cuda_gpu() : make_simulated_gpu();
  if (!gpu) GTEST_SKIP() << "there is no CUDA GPU";
}

IoOptions EachGpu::io() const {
  if (GetParam() == "cuda") return {};
  return {.seams = std::make_shared<aio::Seams>(aio::Seams{.devices = gpu->runtime()})};
}

EachGpu::Array EachGpu::upload(const void* data, DType dtype, std::uint64_t count, int index) {
  const auto memory = gpu->runtime()->allocate(index, bytes_of(dtype, count));
  gpu->runtime()->copy_now(index, memory.get(), data, bytes_of(dtype, count));
  return {memory, {memory.get(), dtype, {count}, Place::cuda(index)}};
}

Bytes EachGpu::download(const Array& array) {
  Bytes bytes(array.view.bytes());
  gpu->runtime()->copy_now(array.view.place.gpu, bytes.data(), array.view.data, bytes.size());
  return bytes;
}

}  // namespace swapline::testing
