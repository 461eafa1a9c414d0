#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "aio/alignment.hpp"
#include "aio/file.hpp"
#include "swapline/io.hpp"

namespace swapline::aio {

inline constexpr unsigned most_blocking_threads = 32;

/// One system-level read or write. It stays at its address until it is reaped.
struct Request {
  Direction direction = Direction::read;
  const File* file = nullptr;
  std::uint64_t offset = 0;
  std::byte* data = nullptr;
  std::size_t size = 0;
  std::int64_t result = 0;  // Set by the backend: bytes moved, or a negated errno.
};

struct BackendSetup {
  unsigned depth;             // Never more requests than this are in flight.
  int doorbell;               // An eventfd, to be written when there is something to reap.
  std::span<std::byte> pool;  // Memory worth registering.
};

/// The boundary to the operating system: all that changes a store's bytes or makes them durable.
/// A backend reports what happened and retries nothing.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // One thread makes these two calls. Every submitted request is reaped once, refused ones too.
  virtual void submit(std::span<Request* const> requests) = 0;
  virtual void reap(std::vector<Request*>& finished) = 0;  // Appends, and does not block.

  /// Requests on any route but the queue are given to `perform`, on any thread, which blocks.
  virtual Route route_for(const File& file) const { return file.route(); }
  virtual void perform(Request& request);

  // Any thread makes these. They block, and return 0 or an errno.
  virtual int sync(const File& file);
  virtual int truncate(const File& file, std::uint64_t size);
  virtual int reserve(const File& file, std::uint64_t offset, std::uint64_t size);
  virtual int rename(const std::filesystem::path& from, const std::filesystem::path& to);
  virtual int remove(const std::filesystem::path& path);

  /// Brackets a time in which `file` is much used. No request for it may be in flight.
  virtual void attach(const File& /*file*/) {}
  virtual void detach(const File& /*file*/) {}

  virtual std::vector<Capability> capabilities() const { return {}; }
};

// These throw an `Error` with the errno if the kernel refuses.
std::unique_ptr<Backend> make_uring_backend(const BackendSetup& setup);
std::unique_ptr<Backend> make_libaio_backend(const BackendSetup& setup);
std::unique_ptr<Backend> make_thread_backend(const BackendSetup& setup);

/// Opens the backend called `name`, or the best one for "auto", and records why in `report`.
std::unique_ptr<Backend> open_backend(std::string_view name, const BackendSetup& setup,
                                      IoReport& report);

}  // namespace swapline::aio
