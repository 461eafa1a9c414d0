#include "swapper/safetensors/host_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cerrno>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"

namespace swapline::safetensors {
namespace {

constexpr std::uint64_t cache_line = 64;

std::uint64_t bytes_in(const TensorInfo& tensor) {
  return bytes_of(tensor.dtype, count_of(tensor.shape));
}

/// Empty tensors get some too, so that no two have one address.
std::uint64_t room_for(const TensorInfo& tensor) {
  return round_up(std::max<std::uint64_t>(bytes_in(tensor), 1), cache_line);
}

std::shared_ptr<void> map_huge(std::uint64_t size) {
  void* address = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    fail(ErrorCode::unavailable, "cannot allocate {} of host memory for the weights: {}",
         format_size(size), errno_text(errno));
  }
  ::madvise(address, size, MADV_HUGEPAGE);
  return {address, [size](void* mapping) { ::munmap(mapping, size); }};
}

void drop_whole_pages(void* data, std::uint64_t size) {
  const auto address = std::bit_cast<std::uintptr_t>(data);
  const std::uint64_t first = round_up(address, ::getpagesize());
  const std::uint64_t end = round_down(address + size, ::getpagesize());
  if (first < end)
    ::madvise(static_cast<std::byte*>(data) + (first - address), end - first, MADV_DONTNEED);
}

}  // namespace

std::vector<HostTensor> allocate_on_host(std::span<const TensorInfo> tensors) {
  if (tensors.empty()) return {};
  std::uint64_t total = 0;
  for (const TensorInfo& tensor : tensors) total += room_for(tensor);
  const std::shared_ptr<void> mapping = map_huge(total);
  auto* next = static_cast<std::byte*>(mapping.get());
  std::vector<HostTensor> allocated;
  allocated.reserve(tensors.size());
  for (const TensorInfo& tensor : tensors) {
    const auto release = [mapping, size = bytes_in(tensor)](void* data) {
      drop_whole_pages(data, size);
    };
    HostTensor& added = allocated.emplace_back();
    added.view = {next, tensor.dtype, tensor.shape};
    added.memory.reset(next, release);
    next += room_for(tensor);
  }
  return allocated;
}

}  // namespace swapline::safetensors
