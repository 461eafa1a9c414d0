#include <liburing.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <mutex>

#include "aio/backends/backend.hpp"
#include "aio/fail.hpp"
#include "aio/fork.hpp"

namespace swapline::aio {
namespace {

constexpr std::size_t largest_registered_buffer = 1_GiB;
constexpr std::size_t file_slots = 64;

/// An io_uring that forked children neither map nor hold open.
struct Ring : io_uring {
  explicit Ring(unsigned depth) : io_uring{} {
    // No set-up flags: they gain nothing at these request sizes, and sandboxes reject them.
    const int result = io_uring_queue_init(depth, this, 0);
    if (result < 0) throw refusal(-result, "io_uring_setup");
    io_uring_ring_dontfork(this);
    close_in_children(ring_fd);
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() {
    // The kernel tears a ring down later; this returns the locked-memory allowance now.
    io_uring_unregister_buffers(this);
    keep_in_children(ring_fd);
    io_uring_queue_exit(this);
  }
};

class UringBackend final : public Backend {
 public:
  explicit UringBackend(const BackendSetup& setup) : ring_(setup.depth), setup_(setup) {
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) {
      throw refusal(ENOSYS, "io_uring reads and writes need Linux 5.6");
    }
    if (const int result = io_uring_register_eventfd(&ring_, setup.doorbell); result < 0) {
      throw refusal(-result, "io_uring_register");
    }
    if (const int result = io_uring_enter(ring_.ring_fd, 0, 0, 0, nullptr); result < 0) {
      throw refusal(-result, "io_uring_enter");
    }
    register_pool();
    const std::vector<int> vacant(file_slots, -1);
    files_error_ = -io_uring_register_files(&ring_, vacant.data(), file_slots);
  }

  void submit(std::span<Request* const> requests) override {
    for (Request* request : requests) {
      unsubmitted_.push_back(request);
      if (fatal_error_ == 0) prepare(*io_uring_get_sqe(&ring_), *request);
    }
    flush();
  }

  void reap(std::vector<Request*>& finished) override {
    io_uring_cqe* entry = nullptr;
    while (io_uring_peek_cqe(&ring_, &entry) == 0) {
      auto* request = static_cast<Request*>(io_uring_cqe_get_data(entry));
      request->result = entry->res;
      finished.push_back(request);
      io_uring_cqe_seen(&ring_, entry);
    }
    flush();
    if (fatal_error_ == 0) return;
    for (Request* request : std::exchange(unsubmitted_, {})) {
      request->result = -fatal_error_;
      finished.push_back(request);
    }
  }

  void attach(const File& file) override { replace_file(nullptr, &file); }
  void detach(const File& file) override { replace_file(&file, nullptr); }

  std::vector<Capability> capabilities() const override {
    Capability buffers{"registered buffers", pool_error_ == 0, format_size(setup_.pool.size())};
    if (!buffers.in_use) {
      buffers.detail = errno_text(pool_error_) + "; the kernel pins pages for each request instead";
      buffers.remedy = "raise the locked-memory limit (ulimit -l) above the memory budget";
    }
    return {buffers,
            {"registered files", files_error_ == 0,
             files_error_ == 0 ? "the data files" : errno_text(files_error_)}};
  }

 private:
  void register_pool() {
    std::vector<iovec> parts;
    for (std::size_t at = 0; at < setup_.pool.size(); at += largest_registered_buffer) {
      parts.push_back(
          {setup_.pool.data() + at, std::min(largest_registered_buffer, setup_.pool.size() - at)});
    }
    pool_error_ = -io_uring_register_buffers(&ring_, parts.data(), parts.size());
  }

  void replace_file(const File* present, const File* wanted) {
    const std::lock_guard lock(files_mutex_);
    auto* slot = std::find(files_.begin(), files_.end(), present);
    if (files_error_ != 0 || slot == files_.end()) return;
    int descriptor = wanted != nullptr ? wanted->descriptor() : -1;
    const int updated =
        io_uring_register_files_update(&ring_, slot - files_.begin(), &descriptor, 1);
    *slot = updated == 1 ? wanted : nullptr;
  }

  /// The registered buffer that holds all of the request's memory, or -1.
  int buffer_index(const Request& request) const {
    const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(request.data) -
                                  reinterpret_cast<std::uintptr_t>(setup_.pool.data());
    if (pool_error_ != 0 || offset >= setup_.pool.size()) return -1;
    const std::size_t index = offset / largest_registered_buffer;
    const bool straddles = (offset + request.size - 1) / largest_registered_buffer != index;
    return straddles ? -1 : static_cast<int>(index);
  }

  void prepare(io_uring_sqe& entry, Request& request) {
    const bool reading = request.direction == Direction::read;
    io_uring_prep_rw(reading ? IORING_OP_READ : IORING_OP_WRITE, &entry, request.file->descriptor(),
                     request.data, request.size, request.offset);
    if (const int index = buffer_index(request); index >= 0) {
      entry.opcode = reading ? IORING_OP_READ_FIXED : IORING_OP_WRITE_FIXED;
      entry.buf_index = index;
    }
    if (const auto* slot = std::find(files_.begin(), files_.end(), request.file);
        slot != files_.end()) {
      entry.fd = static_cast<int>(slot - files_.begin());
      entry.flags |= IOSQE_FIXED_FILE;
    }
    io_uring_sqe_set_data(&entry, &request);
  }

  void flush() {
    if (unsubmitted_.empty() || fatal_error_ != 0) return;
    const int result = io_uring_submit(&ring_);
    if (result >= 0) {
      unsubmitted_.erase(unsubmitted_.begin(), unsubmitted_.begin() + result);
    } else if (result != -EINTR && result != -EAGAIN && result != -EBUSY) {
      fatal_error_ = -result;  // The ring is never entered again, so its entries stay inert.
    }
    if (!unsubmitted_.empty()) eventfd_write(setup_.doorbell, 1);  // Reap, then try again.
  }

  Ring ring_;
  BackendSetup setup_;
  std::vector<Request*> unsubmitted_;
  std::mutex files_mutex_;
  std::array<std::atomic<const File*>, file_slots> files_{};
  int pool_error_ = 0;
  int files_error_ = 0;
  int fatal_error_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_uring_backend(const BackendSetup& setup) {
  return std::make_unique<UringBackend>(setup);
}

}  // namespace swapline::aio
