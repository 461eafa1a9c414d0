#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <utility>

#include "swapline/io.hpp"

// A timeline of the process, in the JSON trace format that Perfetto opens. While it is off, a span
// costs one load and a branch.
namespace swapline::aio::trace {

inline std::atomic<bool> is_on = false;

enum class Track {
  thread,  // Ends on the thread where it began, with no `co_await` in between.
  own,     // May change threads, and overlap others of its name.
};

/// These two are for `BasicSpan`. A number is never 0.
std::uint64_t record_begin(Track track, const char* name, std::string_view subject,
                           std::uint64_t bytes) noexcept;
void record_end(Track track, const char* name, std::uint64_t number) noexcept;

/// Records the time until its destruction. `name` is a literal, and `subject` an ID or a path.
template <Track track>
class BasicSpan {
 public:
  BasicSpan() = default;
  explicit BasicSpan(const char* name, std::string_view subject = {}, std::uint64_t bytes = 0)
      : name_(name),
        number_(is_on.load(std::memory_order_relaxed) ? record_begin(track, name, subject, bytes)
                                                      : 0) {}
  BasicSpan(BasicSpan&& other) noexcept { *this = std::move(other); }
  BasicSpan& operator=(BasicSpan&& other) noexcept {
    std::swap(name_, other.name_);
    std::swap(number_, other.number_);
    return *this;
  }
  ~BasicSpan() {
    if (number_ != 0) record_end(track, name_, number_);
  }

 private:
  const char* name_ = nullptr;
  std::uint64_t number_ = 0;
};

using Span = BasicSpan<Track::thread>;
using AsyncSpan = BasicSpan<Track::own>;

/// While it lives, all of this process's spans go to `path`, or if that is empty, to the path in
/// SWAPLINE_TRACE, if any. Sessions of one process that name the same path share a file.
class Session {
 public:
  explicit Session(const std::filesystem::path& path);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  /// Which file is written, or why it no longer is.
  std::optional<Capability> capability() const;

 private:
  std::filesystem::path path_;
};

}  // namespace swapline::aio::trace
