#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <limits>
#include <optional>

#include "aio/engine.hpp"
#include "aio/fail.hpp"
#include "swapline/io.hpp"

namespace swapline {

using aio::File;
using aio::FileRange;
using aio::Slice;
using aio::Task;

namespace {

// Files are opened only while they are being moved, so any number of transfers can be pending.
constexpr std::size_t most_open_files = 64;

}  // namespace

class FileIo::Impl {
 public:
  Impl(std::uint64_t memory, const IoOptions& options)
      : engine(memory, memory / 2, options), open_files_(engine.workers, most_open_files) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { engine.operations.drain(); }

  Transfer start(Direction direction, const std::filesystem::path& path, std::uint64_t offset,
                 std::span<std::byte> memory, Place place) {
    engine.home.require();
    engine.operations.report_failure();
    constexpr std::uint64_t largest_file = std::numeric_limits<std::int64_t>::max() - block_bytes;
    if (memory.size() > largest_file || offset > largest_file - memory.size()) {
      fail(ErrorCode::invalid_argument, "offset {} and size {} pass the end of any file", offset,
           memory.size());
    }
    engine.admit(place, memory.data(), memory.size());

    aio::Movement movement{direction};
    movement.add_whole(place, memory.data(), memory.size(), offset);
    if (memory.empty()) movement.add(Place::host(), {nullptr, 0, offset});  // Still opens the file.
    // The slices of one step are adjacent, in memory and in the file.
    movement.step = [this, direction, path = path.empty() ? path : std::filesystem::absolute(path)](
                        std::vector<Slice> slices) {
      Slice whole = slices.front();
      whole.size = slices.back().memory + slices.back().size - whole.memory;
      return open_files_.pass(direction == Direction::read ? read(path, whole)
                                                           : write(path, whole));
    };
    return engine.start(std::move(movement));
  }

  aio::Engine engine;

 private:
  Task read(std::filesystem::path path, Slice slice) {
    co_await engine.workers.enter();
    const File file(std::move(path), O_RDONLY | O_DIRECT);
    const FileRange range{&file, slice.tag, slice.memory, slice.size};
    co_await move_in_runs(Direction::read, range);
  }

  Task write(std::filesystem::path path, Slice slice) {
    co_await engine.workers.enter();
    const File file(path, O_WRONLY | O_CREAT | O_DIRECT);
    const std::uint64_t start = slice.tag;
    const std::uint64_t end = start + slice.size;
    // Writes that extend a file run one at a time in the kernel.
    if (slice.size > engine.run_size() && end > file.size()) {
      const int error = engine.disk.backend().reserve(file, start, slice.size);
      if (error != 0 && error != EOPNOTSUPP) {
        throw system_error(error, fmt::format("reserve {} in", format_size(slice.size)), path);
      }
    }
    const auto part = [&](const File& target, std::uint64_t from, std::uint64_t to) {
      return FileRange{&target, from, slice.memory + (from - start), to - from};
    };
    const std::uint64_t first_block = std::min(round_up(start), end);
    const std::uint64_t last_block = std::max(round_down(end), first_block);
    co_await move_in_runs(Direction::write, part(file, first_block, last_block));
    if (first_block == start && last_block == end) co_return;

    // Partial blocks go through the page cache, which merges them safely with their neighbours.
    const File buffered(path, O_WRONLY);
    co_await engine.disk.transfer(Direction::write, part(buffered, start, first_block));
    co_await engine.disk.transfer(Direction::write, part(buffered, last_block, end));
  }

  Task move_in_runs(Direction direction, FileRange range) {
    if (range.size == 0) co_return;
    const std::size_t run = engine.run_size(*range.file);
    const std::uint64_t base = round_down(range.offset);
    const std::uint64_t end = range.offset + range.size;
    const auto job = [=, this](std::size_t index) {
      const std::uint64_t from = std::max(range.offset, base + index * run);
      const std::uint64_t to = std::min(end, base + (index + 1) * run);
      return move_run(direction, {range.file, from, range.data + (from - range.offset), to - from});
    };
    co_await engine.workers.for_each(divide_up(end - base, run), engine.pool.staging_size() / run,
                                     job);
  }

  Task move_run(Direction direction, FileRange range) {
    const std::size_t lead = range.offset % block_bytes;
    if (!range.file->is_direct() || range.file->route() == aio::Route::workers ||
        (lead == 0 && engine.reaches_directly(range.data, range.size))) {
      co_await engine.disk.transfer(direction, range);
      co_return;
    }
    const aio::Lease staging = co_await engine.pool.stage(lead + range.size);
    const FileRange blocks{range.file, range.offset - lead, staging.data(), staging.size(),
                           staging.size() - lead - range.size};
    if (direction == Direction::write) engine.disk.stage(staging.data(), range.data, range.size);
    co_await engine.disk.transfer(direction, blocks);
    if (direction == Direction::read) {
      engine.disk.unstage(range.data, staging.data() + lead, range.size);
    }
  }

  aio::Turnstile open_files_;
};

FileIo::FileIo(std::uint64_t memory, const IoOptions& options)
    : impl_(aio::make_process_bound<Impl>(memory, options)) {}

Transfer FileIo::read(const std::filesystem::path& file, std::uint64_t offset, void* data,
                      std::size_t size, Place place) {
  return impl_->start(Direction::read, file, offset, {static_cast<std::byte*>(data), size}, place);
}

Transfer FileIo::write(const std::filesystem::path& file, std::uint64_t offset, const void* data,
                       std::size_t size, Place place) {
  return impl_->start(Direction::write, file, offset, {aio::as_source(data), size}, place);
}

void FileIo::wait_all() {
  impl_->engine.home.require();
  impl_->engine.operations.drain();
  impl_->engine.operations.report_failure();
}

IoReport FileIo::report() const { return impl_->engine.report(); }

}  // namespace swapline
