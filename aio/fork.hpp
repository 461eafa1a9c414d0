#pragma once

#include <memory>
#include <utility>

#include "swapline/error.hpp"

// A forked child has none of the engine's threads and none of its pool. It may carry Swapline's
// objects around and destroy them, but must neither use them nor keep the parent's locks alive.
namespace swapline::aio {

/// Remembers the process that constructed it.
class HomeProcess {
 public:
  HomeProcess();
  bool is_current() const;
  void require() const;

 private:
  unsigned generation_;
};

/// Has every forked child close `descriptor`, until `keep_in_children` is called for it.
void close_in_children(int descriptor);
void keep_in_children(int descriptor);

/// Like `make_shared`, but a forked child leaks the object instead of destroying it.
template <class T, class... Args>
std::shared_ptr<T> make_process_bound(Args&&... args) {
  return {new T(std::forward<Args>(args)...), [home = HomeProcess()](T* object) {
            if (home.is_current()) delete object;
          }};
}

}  // namespace swapline::aio
