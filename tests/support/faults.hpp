#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "aio/seams.hpp"

namespace swapline::testing {

/// Sits between the engine and a real backend. It must outlive what is opened with its options.
class Faults {
 public:
  /// May shorten the request, which is then carried out, or return a result to give in its place.
  using OnRequest = std::function<std::optional<std::int64_t>(aio::Request&)>;
  /// Sees "sync NAME", "reserve NAME", "rename NAME" or "remove NAME". Returns an errno, or 0 to
  /// let the call through.
  using OnCall = std::function<int(const std::string& call)>;

  IoOptions options(IoOptions base = {});

  void on_request(OnRequest hook);
  void on_call(OnCall hook);
  /// Fails the data file's requests in one direction, after letting `spared` of them through.
  void fail_data(Direction direction, int error, int spared = 0);
  void fail_calls(std::string prefix, int error);
  void heal();

  /// Reports no queued request as done until `answer`.
  void fall_silent() { silent_ = true; }
  void answer();

  std::vector<std::string> take_calls();

 private:
  class Backend;

  std::mutex mutex_;
  OnRequest on_request_;
  OnCall on_call_;
  std::vector<std::string> calls_;
  std::atomic<bool> silent_ = false;
  int doorbell_ = -1;  // Of the latest backend.
};

}  // namespace swapline::testing
