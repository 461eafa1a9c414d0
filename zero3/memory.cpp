#include "zero3/memory.hpp"

#include <sys/mman.h>

#include <cstring>

#include "aio/fail.hpp"
#include "aio/seams.hpp"

namespace swapline::zero3 {

Memory::Memory(Place device, const IoOptions& options) : device_(device) {
  if (device.on_host()) return;
  runtime_ = options.seams && options.seams->devices ? options.seams->devices : aio::cuda_runtime();
  if (const int gpus = runtime_->count(); device.gpu >= gpus) {
    fail(ErrorCode::unavailable, "there is no GPU {}; this machine has {}", device.gpu, gpus);
  }
}

Buffer Memory::allocate(Place place, std::size_t size) const {
  size = round_up(std::max<std::size_t>(size, 1));
  if (!place.on_host()) {
    const std::shared_ptr<std::byte> memory = runtime_->allocate(place.gpu, size);
    return {{memory.get(), Place::cuda(place.gpu)}, memory};
  }
  void* const mapped =
      ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    fail(ErrorCode::budget_too_small, "cannot allocate {} on the host: {}", format_size(size),
         errno_text(errno));
  }
  ::madvise(mapped, size, MADV_HUGEPAGE);
  struct Pages {
    std::shared_ptr<void> mapping;
    std::shared_ptr<void> pin{};
  };
  const auto pages =
      std::make_shared<Pages>(Pages{{mapped, [size](void* doomed) { ::munmap(doomed, size); }}});
  if (runtime_) pages->pin = runtime_->pin(device_.gpu, {static_cast<std::byte*>(mapped), size});
  return {{static_cast<std::byte*>(mapped)}, pages};
}

void Memory::copy(Pointer to, Pointer from, std::size_t size) const {
  if (size == 0) return;
  if (to.place.on_host() && from.place.on_host()) {
    std::memcpy(to.data, from.data, size);
  } else {
    runtime_->copy_now(device_.gpu, to.data, from.data, size);
  }
}

void Memory::zero(Pointer at, std::size_t size) const {
  std::vector<std::byte> zeros(std::min<std::size_t>(size, 256_KiB));
  for (std::size_t done = 0; done < size; done += zeros.size()) {
    copy(at + done, {zeros.data()}, std::min(zeros.size(), size - done));
  }
}

void Memory::finish_compute() const {
  if (runtime_) runtime_->finish(device_);
}

}  // namespace swapline::zero3
