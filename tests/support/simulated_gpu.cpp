#include <atomic>
#include <bit>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <list>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "tests/support/gpu.hpp"

namespace swapline::testing {
namespace {

using namespace std::chrono_literals;

constexpr int gpu_count = 4;

// A GPU address is a host address with the GPU's number, plus one, in bits that no CPU accepts.
constexpr unsigned tag_shift = 52;

int gpu_of(const void* address) {
  return static_cast<int>(reinterpret_cast<std::uintptr_t>(address) >> tag_shift) - 1;
}

std::byte* retagged(const void* address, int gpu) {
  const std::uintptr_t plain =
      reinterpret_cast<std::uintptr_t>(address) & ((1ULL << tag_shift) - 1);
  return std::bit_cast<std::byte*>(plain | static_cast<std::uintptr_t>(gpu + 1) << tag_shift);
}

void copy_bytes(void* to, const void* from, std::size_t size) {
  std::memcpy(retagged(to, -1), retagged(from, -1), size);
}

/// Work in order, on a thread. Like a driver's, the queue is finite, and after a crash it is inert.
class SimulatedStream {
 public:
  explicit SimulatedStream(const std::atomic<bool>& crashed)
      : crashed_(crashed), thread_([this](const std::stop_token& stop) { serve(stop); }) {}

  void enqueue(std::function<void()> work) {
    constexpr std::size_t capacity = 64;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return queue_.size() < capacity; });
    queue_.push_back(std::move(work));
    changed_.notify_all();
  }

  void wait_for(std::function<bool()> condition) {
    enqueue([this, condition = std::move(condition)] {
      while (!crashed_ && !condition()) std::this_thread::sleep_for(20us);
    });
  }

  std::shared_ptr<std::atomic<bool>> record() {
    auto reached = std::make_shared<std::atomic<bool>>();
    enqueue([reached] { *reached = true; });
    return reached;
  }

  void synchronize() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return queue_.empty(); });
  }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return !queue_.empty(); })) {
      const std::function<void()> work = queue_.front();
      lock.unlock();
      if (!crashed_) work();
      lock.lock();
      queue_.pop_front();
      changed_.notify_all();
    }
  }

  const std::atomic<bool>& crashed_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> queue_;
  std::jthread thread_;
};

class Machine : public aio::DeviceRuntime {
 public:
  Machine() {
    for (int gpu = 0; gpu < gpu_count; ++gpu) default_streams_.push_back(&new_stream());
  }

  int count() override { return gpu_count; }
  std::string describe(int /*gpu*/) override { return "simulated"; }
  std::unique_ptr<aio::DeviceQueue> open(int gpu) override;
  std::shared_ptr<void> pin(int /*gpu*/, std::span<std::byte> /*memory*/) override {
    return std::make_shared<int>();
  }

  std::shared_ptr<std::byte> allocate(int gpu, std::size_t size) override {
    const auto backing = std::make_shared<std::vector<std::byte>>(size);
    return {backing, retagged(backing->data(), gpu)};
  }

  void copy_now(int gpu, void* to, const void* from, std::size_t size) override {
    stream_at(Place::cuda(gpu)).synchronize();
    copy_bytes(to, from, size);
  }

  void finish(Place place) override { stream_at(place).synchronize(); }

  SimulatedStream& new_stream() {
    const std::lock_guard lock(streams_mutex_);
    return streams_.emplace_back(crashed);
  }

  SimulatedStream& stream_at(Place place) {
    return place.stream != nullptr ? *static_cast<SimulatedStream*>(place.stream)
                                   : *default_streams_[place.gpu];
  }

  void synchronize() {
    const std::lock_guard lock(streams_mutex_);
    for (SimulatedStream& stream : streams_) stream.synchronize();
  }

  /// Every driver call holds the result.
  std::shared_lock<std::shared_mutex> enter() {
    std::shared_lock lock(driver);
    if (crashed) throw Error(ErrorCode::device, "the simulated GPU has crashed");
    return lock;
  }

  std::atomic<bool> crashed = false;
  std::atomic<Stream> capturing = nullptr;
  std::shared_mutex driver;

 private:
  std::mutex streams_mutex_;
  std::list<SimulatedStream> streams_;
  std::vector<SimulatedStream*> default_streams_;
};

class Event final : public aio::DeviceEvent {
 public:
  Event(Machine& machine, int gpu, SimulatedStream& stream)
      : machine_(machine), gpu_(gpu), reached_(stream.record()) {}

  void order_before(Stream stream) override {
    machine_.stream_at(Place::cuda(gpu_, stream)).wait_for([reached = reached_] {
      return reached->load();
    });
  }

 private:
  Machine& machine_;
  int gpu_;
  std::shared_ptr<std::atomic<bool>> reached_;
};

class Queue final : public aio::DeviceQueue {
 public:
  Queue(Machine& machine, int gpu) : machine_(machine), gpu_(gpu), stream_(machine.new_stream()) {}
  ~Queue() override { stream_.synchronize(); }

  std::span<aio::Flag> flags() override { return flags_; }

  Stream stream() override { return &stream_; }
  std::size_t capacity() override { return 48; }

  void wait_until(const aio::Flag& flag, std::uint32_t value) override {
    const auto call = machine_.enter();
    stream_.wait_for([&flag, value] { return aio::has_reached(flag, value); });
  }
  void copy(void* to, const void* from, std::size_t size) override {
    const auto call = machine_.enter();
    EXPECT_EQ(std::max(gpu_of(to), gpu_of(from)), gpu_);
    stream_.enqueue([=] { copy_bytes(to, from, size); });
  }
  void signal(aio::Flag& flag, std::uint32_t value) override {
    const auto call = machine_.enter();
    stream_.enqueue([&flag, value] { flag = value; });
  }
  std::shared_ptr<aio::DeviceEvent> mark(Stream stream) override {
    const auto call = machine_.enter();
    return std::make_shared<Event>(machine_, gpu_, machine_.stream_at(Place::cuda(gpu_, stream)));
  }
  void check() override { machine_.enter(); }
  void synchronize() override {
    machine_.synchronize();
    check();
  }
  bool owns(const void* address) override {
    check();
    return gpu_of(address) == gpu_;
  }
  bool is_capturing(Stream stream) override {
    return stream != nullptr && stream == machine_.capturing;
  }

 private:
  Machine& machine_;
  int gpu_;
  SimulatedStream& stream_;
  std::array<aio::Flag, flag_count> flags_{};
};

std::unique_ptr<aio::DeviceQueue> Machine::open(int gpu) {
  return std::make_unique<Queue>(*this, gpu);
}

class SimulatedGpu final : public Gpu {
 public:
  std::shared_ptr<aio::DeviceRuntime> runtime() override { return machine_; }
  Stream new_stream(int /*gpu*/) override { return &machine_->new_stream(); }
  void stall(Place place, std::chrono::milliseconds time) override {
    machine_->stream_at(place).enqueue([time] { std::this_thread::sleep_for(time); });
  }
  void copy(Place place, void* to, const void* from, std::size_t size) override {
    machine_->stream_at(place).enqueue([=] { copy_bytes(to, from, size); });
  }
  void synchronize(Place place) override { machine_->stream_at(place).synchronize(); }
  void crash(Place place, std::chrono::milliseconds after) override {
    stall(place, after);
    machine_->stream_at(place).enqueue([&crashed = machine_->crashed] { crashed = true; });
  }
  void block_the_driver(Place /*place*/) override {
    const std::lock_guard lock(machine_->driver);
    machine_->synchronize();
  }

  void capture(Place place, const std::function<void()>& body) override {
    machine_->capturing = place.stream;
    body();
    machine_->capturing = nullptr;
  }

 private:
  std::shared_ptr<Machine> machine_ = std::make_shared<Machine>();
};

}  // namespace

std::unique_ptr<Gpu> make_simulated_gpu() { return std::make_unique<SimulatedGpu>(); }

}  // namespace swapline::testing
