#include <sys/eventfd.h>

#include <algorithm>
#include <mutex>

#include "aio/async/workers.hpp"
#include "aio/backends/backend.hpp"

namespace swapline::aio {
namespace {

class ThreadBackend final : public Backend {
 public:
  explicit ThreadBackend(const BackendSetup& setup)
      : doorbell_(setup.doorbell),
        threads_("swapline-pio", std::min(setup.depth, most_blocking_threads)) {}

  void submit(std::span<Request* const> requests) override {
    for (Request* request : requests) serve(*request).start();
  }

  void reap(std::vector<Request*>& finished) override {
    const std::lock_guard lock(mutex_);
    finished.append_range(finished_);
    finished_.clear();
  }

 private:
  Detached serve(Request& request) {
    co_await threads_.enter();
    perform(request);
    {
      const std::lock_guard lock(mutex_);
      finished_.push_back(&request);
    }
    eventfd_write(doorbell_, 1);
  }

  int doorbell_;
  std::mutex mutex_;
  std::vector<Request*> finished_;
  Workers threads_;
};

}  // namespace

std::unique_ptr<Backend> make_thread_backend(const BackendSetup& setup) {
  return std::make_unique<ThreadBackend>(setup);
}

}  // namespace swapline::aio
