#pragma once

#include <barrier>
#include <cstring>
#include <future>

#include "aio/device/runtime.hpp"
#include "swapline/collectives.hpp"
#include "tests/optimizer/reference.hpp"

namespace swapline::testing {

/// One of several ranks that are threads. With `gpu`, their tensors lie on it, as with NCCL.
class ThreadRank final : public zero3::Collectives {
 public:
  using Body = std::function<void(const std::shared_ptr<ThreadRank>&)>;

  /// Runs `body` on each rank, and throws the error of the first that has one.
  static void run(unsigned count, const Body& body,
                  const std::shared_ptr<aio::DeviceRuntime>& gpu = {}) {
    Meeting meeting{std::vector<std::string>(count), std::barrier<>(count)};
    std::vector<std::future<void>> ranks;
    for (unsigned rank = 0; rank < count; ++rank) {
      ranks.push_back(std::async(std::launch::async, [&, rank] {
        // A rank that throws must not leave the others waiting.
        const std::shared_ptr<void> leave(nullptr,
                                          [&](void*) { meeting.barrier.arrive_and_drop(); });
        body(std::make_shared<ThreadRank>(meeting, rank, gpu));
      }));
    }
    for (std::future<void>& rank : ranks) rank.get();
  }

  struct Meeting {
    std::vector<std::string> messages;
    std::barrier<> barrier;
  };

  ThreadRank(Meeting& meeting, unsigned rank, std::shared_ptr<aio::DeviceRuntime> gpu)
      : meeting_(meeting), rank_(rank), gpu_(std::move(gpu)) {}

  unsigned rank() const override { return rank_; }
  unsigned count() const override { return meeting_.messages.size(); }
  Place place() const override { return gpu_ ? Place::cuda() : Place::host(); }
  Ranks for_swapper() {
    return {rank_, count(), [this](const std::string& own) { return exchange(own); }};
  }

  std::vector<std::string> exchange(const std::string& own) override {
    meeting_.messages[rank_] = own;
    meeting_.barrier.arrive_and_wait();
    std::vector<std::string> all = meeting_.messages;
    meeting_.barrier.arrive_and_wait();
    return all;
  }

  void all_gather(const TensorView& parts) override {
    const std::size_t size = parts.bytes() / count();
    auto* next = static_cast<std::byte*>(parts.data);
    for (const std::string& part : exchange(fetch(next + rank_ * size, size)))
      copy(std::exchange(next, next + size), part.data(), size);
  }

  void reduce_scatter(const TensorView& parts) override {
    const std::size_t size = parts.bytes() / count();
    std::vector<float> sum(parts.count() / count());
    for (const std::string& all : exchange(fetch(parts.data, parts.bytes()))) {
      const char* const own = all.data() + rank_ * size;
      std::ranges::transform(sum, widened(Bytes(own, own + size), parts.dtype), sum.begin(),
                             std::plus());
    }
    copy(static_cast<std::byte*>(parts.data) + rank_ * size, narrowed(sum, parts.dtype).data(),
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

  Meeting& meeting_;
  unsigned rank_;
  std::shared_ptr<aio::DeviceRuntime> gpu_;
};

}  // namespace swapline::testing
