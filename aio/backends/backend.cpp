#include "aio/backends/backend.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>

#include "aio/fail.hpp"

namespace swapline::aio {
namespace {

int errno_of(long result) { return result == 0 ? 0 : errno; }

struct Candidate {
  std::string_view name;
  std::unique_ptr<Backend> (*make)(const BackendSetup&);
  std::string_view remedy;
};

constexpr std::array<Candidate, 3> best_first = {{
    {"io_uring", make_uring_backend,
     "allow io_uring_setup, io_uring_enter and io_uring_register in the container's seccomp "
     "profile, and set the sysctl kernel.io_uring_disabled to 0"},
    {"libaio", make_libaio_backend,
     "allow io_setup in the container's seccomp profile, or raise the sysctl fs.aio-max-nr"},
    {"threads", make_thread_backend, "raise the limit on threads (ulimit -u)"},
}};

}  // namespace

void Backend::perform(Request& request) {
  const int descriptor = request.file->descriptor();
  const auto offset = static_cast<off_t>(request.offset);
  const ssize_t moved = request.direction == Direction::read
                            ? ::pread(descriptor, request.data, request.size, offset)
                            : ::pwrite(descriptor, request.data, request.size, offset);
  request.result = moved < 0 ? -errno : moved;
}

// fdatasync also makes a file's size and a directory's entries durable.
int Backend::sync(const File& file) {
  return errno_of(TEMP_FAILURE_RETRY(::fdatasync(file.descriptor())));
}

int Backend::truncate(const File& file, std::uint64_t size) {
  return errno_of(TEMP_FAILURE_RETRY(::ftruncate(file.descriptor(), static_cast<off_t>(size))));
}

int Backend::reserve(const File& file, std::uint64_t offset, std::uint64_t size) {
  return errno_of(TEMP_FAILURE_RETRY(
      ::fallocate(file.descriptor(), 0, static_cast<off_t>(offset), static_cast<off_t>(size))));
}

int Backend::rename(const std::filesystem::path& from, const std::filesystem::path& to) {
  return errno_of(std::rename(from.c_str(), to.c_str()));
}

int Backend::remove(const std::filesystem::path& path) { return errno_of(::unlink(path.c_str())); }

std::unique_ptr<Backend> open_backend(std::string_view name, const BackendSetup& setup,
                                      IoReport& report) {
  for (const Candidate& candidate : best_first) {
    if (name != "auto" && name != candidate.name) continue;
    try {
      auto backend = candidate.make(setup);
      report.backend = candidate.name;
      report.capabilities.push_back(
          {report.backend, true, name == "auto" ? "the best that is allowed" : "chosen by name"});
      return backend;
    } catch (const Error& error) {
      if (name != "auto" || &candidate == &best_first.back()) {
        throw Error(ErrorCode::unavailable,
                    fmt::format("the {} backend is not available ({}); {}", candidate.name,
                                error.what(), candidate.remedy),
                    {.system_errno = error.system_errno()});
      }
      report.capabilities.push_back(
          {std::string(candidate.name), false, error.what(), std::string(candidate.remedy)});
    }
  }
  fail(ErrorCode::invalid_argument,
       "there is no backend called {}; the choices are auto, io_uring, libaio and threads",
       in_quotes(name));
}

}  // namespace swapline::aio
