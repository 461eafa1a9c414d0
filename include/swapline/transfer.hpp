#pragma once

#include <chrono>
#include <memory>

#include "swapline/place.hpp"

namespace swapline {

namespace aio {
struct Operation;
}

/// A handle on work in flight. It may move to another thread and outlive the object that made it.
///
/// The memory given to a transfer must stay valid, and otherwise unused, until it is done, so
/// dropping the handle waits. A failure that nobody saw through `wait` is thrown by the next call
/// on the object that started the transfer, and that call does nothing else.
class Transfer {
 public:
  Transfer() = default;  // Already done.
  explicit Transfer(std::shared_ptr<aio::Operation> operation);
  Transfer(Transfer&&) noexcept = default;
  Transfer& operator=(Transfer&& other) noexcept;
  ~Transfer();

  /// Blocks until the work is done, and throws if it failed.
  void wait() const;

  /// Whether the work has ended, well or badly, after waiting at most `patience`.
  bool done(std::chrono::nanoseconds patience = {}) const;

  /// Makes later work on `stream` wait until this transfer has finished with its GPU memory. The
  /// host blocks only if the transfer also involves host memory, or while more is pending than the
  /// GPU's queue holds. A failed read leaves bytes of 0xFF, which are NaN in the usual
  /// floating-point types.
  void order_before(Stream stream) const;

  /// Lets the work go on without the handle. The caller keeps the memory valid by other means.
  void detach() { operation_.reset(); }

 private:
  std::shared_ptr<aio::Operation> operation_;
};

}  // namespace swapline
