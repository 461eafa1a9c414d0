#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>

namespace swapline::aio {

enum class LockKind { shared, exclusive };

/// How a file's requests are best carried out.
enum class Route {
  queue,    // By the backend, as the kernel takes them without waiting for them.
  workers,  // On tmpfs, a request is only a copy.
  threads,  // The file system may hold up the submitter, who would then have one in flight.
};

/// An open file or directory that knows its path.
class File {
 public:
  /// `flags` are those of open(2). O_DIRECT is dropped where it cannot be had for whole blocks.
  File(std::filesystem::path path, int flags);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  const std::filesystem::path& path() const { return path_; }
  bool is_direct() const { return direct_; }
  Route route() const { return route_; }
  std::uint64_t device() const { return device_; }

  std::uint64_t size() const;
  bool is_deleted() const;
  /// Of its file system, for this user. All zeros where that keeps no count.
  std::filesystem::space_info room() const;

  /// Takes an advisory lock that forked children drop. False if it stays held for `patience`.
  bool lock(LockKind kind, std::chrono::milliseconds patience = {});

 private:
  void go_direct();

  std::filesystem::path path_;
  int descriptor_ = -1;
  std::uint64_t device_ = 0;
  bool direct_ = false;
  Route route_ = Route::queue;
  bool locked_ = false;
};

}  // namespace swapline::aio
