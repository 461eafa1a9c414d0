#include <libaio.h>

#include "aio/backends/backend.hpp"
#include "aio/fail.hpp"

namespace swapline::aio {
namespace {

class LibaioBackend final : public Backend {
 public:
  explicit LibaioBackend(const BackendSetup& setup)
      : doorbell_(setup.doorbell), events_(setup.depth) {
    const int result = io_setup(static_cast<int>(setup.depth), &context_);
    if (result < 0) throw refusal(-result, "io_setup");
  }

  ~LibaioBackend() override { io_destroy(context_); }

  void submit(std::span<Request* const> requests) override {
    // The kernel copies each control block, so they need not outlive the call.
    std::vector<iocb> blocks(requests.size());
    std::vector<iocb*> pointers;
    for (Request* request : requests) {
      iocb& block = blocks[pointers.size()];
      const auto prepare = request->direction == Direction::read ? io_prep_pread : io_prep_pwrite;
      prepare(&block, request->file->descriptor(), request->data, request->size,
              static_cast<long long>(request->offset));
      io_set_eventfd(&block, doorbell_);
      block.data = request;
      pointers.push_back(&block);
    }
    // A call may accept only part of a batch; an error concerns the first block that is left.
    for (std::size_t next = 0; next < requests.size();) {
      const int result =
          io_submit(context_, static_cast<long>(requests.size() - next), &pointers[next]);
      if (result > 0) {
        next += result;
      } else {
        requests[next]->result = result;
        refused_.push_back(requests[next++]);
      }
    }
  }

  void reap(std::vector<Request*>& finished) override {
    finished.append_range(refused_);
    refused_.clear();
    timespec no_wait{};
    const int count =
        io_getevents(context_, 0, static_cast<long>(events_.size()), events_.data(), &no_wait);
    for (int index = 0; index < count; ++index) {
      auto* request = static_cast<Request*>(events_[index].data);
      request->result = static_cast<std::int64_t>(events_[index].res);
      finished.push_back(request);
    }
  }

 private:
  io_context_t context_ = nullptr;
  int doorbell_;
  std::vector<io_event> events_;
  std::vector<Request*> refused_;
};

}  // namespace

std::unique_ptr<Backend> make_libaio_backend(const BackendSetup& setup) {
  return std::make_unique<LibaioBackend>(setup);
}

}  // namespace swapline::aio
