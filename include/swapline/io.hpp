#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "swapline/place.hpp"
#include "swapline/transfer.hpp"
#include "swapline/units.hpp"

namespace swapline {

namespace aio {
struct Seams;
}

inline constexpr std::uint64_t default_memory = 256_MiB;
inline constexpr std::uint64_t minimum_memory = 4_MiB;

/// Settings that every object shares. None needs tuning.
struct IoOptions {
  std::string backend = "auto";  // Or "io_uring", "libaio" or "threads".
  unsigned threads = 0;          // For checksums, copies and updates. 0: one per core, up to 16.
  unsigned queue_depth = 64;     // Requests in flight at most.
  std::shared_ptr<const aio::Seams> seams{};  // Where the tests inject faults.
  /// A file for a Perfetto trace of the process while this object lives; by default the one in
  /// SWAPLINE_TRACE, if that is set. If the name is taken, a number is added to it.
  std::filesystem::path trace{};
};

/// One thing that the engine would like to use, and whether it can.
struct Capability {
  std::string name;
  bool in_use = false;
  std::string detail{};  // What is in use, or why this is not.
  std::string remedy{};  // How to get it; empty if there is nothing to fix.
};

struct IoReport {
  std::string backend;
  std::vector<Capability> capabilities;
};

/// Moves bytes between plain files and host or GPU memory, with direct I/O where the file system
/// has it. Any address, length and offset works, from any thread. The files carry no checksums,
/// and transfers that overlap are in no order.
class FileIo {
 public:
  explicit FileIo(std::uint64_t memory = 64_MiB, const IoOptions& options = {});

  /// Fails if the file ends before `offset + size`.
  Transfer read(const std::filesystem::path& file, std::uint64_t offset, void* data,
                std::size_t size, Place place = {});

  /// Creates or extends the file as needed. It neither truncates nor syncs.
  Transfer write(const std::filesystem::path& file, std::uint64_t offset, const void* data,
                 std::size_t size, Place place = {});

  /// Waits for every transfer, detached ones too.
  void wait_all();

  IoReport report() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace swapline
