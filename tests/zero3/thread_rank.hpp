#pragma once

#include <cstring>

#include "aio/device/runtime.hpp"
#include "swapline/collectives.hpp"
#include "tests/optimizer/reference.hpp"
#include "tests/support/rank_threads.hpp"

namespace swapline::testing {

/// One of several ranks that are threads. With `gpu`, their tensors lie on it, as with NCCL.
class ThreadRank final : public zero3::Collectives {
 public:
  using Body = std::function<void(const std::shared_ptr<ThreadRank>&)>;

  /// Runs `body` on each rank, and throws the error of the first that has one.
  static void run(unsigned count, const Body& body,
                  const std::shared_ptr<aio::DeviceRuntime>& gpu = {}) {
    run_as_ranks(count,
                 [&](const Ranks& ranks) { body(std::make_shared<ThreadRank>(ranks, gpu)); });
  }

  ThreadRank(Ranks ranks, std::shared_ptr<aio::DeviceRuntime> gpu)
      : ranks_(std::move(ranks)), gpu_(std::move(gpu)) {}

  unsigned rank() const override { return ranks_.rank; }
  unsigned count() const override { return ranks_.count; }
  Place place() const override { return gpu_ ? Place::cuda() : Place::host(); }
  std::vector<std::string> exchange(const std::string& own) override {
    return ranks_.all_gather(own);
  }

  void all_gather(const TensorView& parts) override {
    const std::size_t size = parts.bytes() / count();
    auto* next = static_cast<std::byte*>(parts.data);
    for (const std::string& part : exchange(fetch(next + rank() * size, size)))
      copy(std::exchange(next, next + size), part.data(), size);
  }

  void reduce_scatter(const TensorView& parts) override {
    const std::size_t size = parts.bytes() / count();
    std::vector<float> sum(parts.count() / count());
    for (const std::string& all : exchange(fetch(parts.data, parts.bytes()))) {
      const char* const own = all.data() + rank() * size;
      std::ranges::transform(sum, widened(Bytes(own, own + size), parts.dtype), sum.begin(),
                             std::plus());
    }
    copy(static_cast<std::byte*>(parts.data) + rank() * size, narrowed(sum, parts.dtype).data(),
         size);
  }

 private:
  void copy(void* to, const void* from, std::size_t size) const {
    gpu_ ? gpu_->copy_now(0, to, from, size) : void(std::memcpy(to, from, size));
  }

  std::string fetch(const void* from, std::size_t size) const {
    std::string bytes(size, '\0');
    copy(bytes.data(), from, size);
    return bytes;
  }

  Ranks ranks_;
  std::shared_ptr<aio::DeviceRuntime> gpu_;
};

}  // namespace swapline::testing
