#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <shared_mutex>
#include <unordered_map>

#include "aio/fail.hpp"
#include "swapline/safetensors.hpp"
#include "swapper/safetensors/converter.hpp"
#include "swapper/safetensors/publisher.hpp"
#include "swapper/safetensors/selection.hpp"
#include "swapper/store/directory.hpp"
#include "swapper/store/tensor_store.hpp"

namespace swapline {
namespace {

using aio::Task;
using safetensors::Converter;
using safetensors::Entry;
using safetensors::TextMap;

/// The elements of a tensor that have been written.
class Coverage {
 public:
  void add(std::uint64_t first, std::uint64_t end) {
    auto next = ends_.lower_bound(first);
    const auto previous = next == ends_.begin() ? ends_.end() : std::prev(next);
    const bool has_previous = previous != ends_.end();
    if ((has_previous && previous->second > first) || (next != ends_.end() && next->first < end)) {
      fail(ErrorCode::invalid_argument, "some of its elements from {} to {} are already written",
           first, end);
    }
    if (next != ends_.end() && next->first == end) end = ends_.extract(next).mapped();
    (has_previous && previous->second == first ? previous->second : ends_[first]) = end;
  }

  std::uint64_t first_missing() const { return ends_.contains(0) ? ends_.at(0) : 0; }

 private:
  std::map<std::uint64_t, std::uint64_t> ends_;  // By first element. No two ranges touch.
};

/// Partial blocks go through the page cache, which merges them safely with their neighbours.
struct Draft {
  aio::File buffered;
  aio::File direct;
};

struct Slot {
  const Draft* draft;
  std::uint64_t offset;
  Entry entry;
  Coverage written{};
};

void check_names(const std::vector<TensorSpec>& tensors, const TextMap& metadata) {
  std::unordered_map<std::string_view, bool> is_alias;
  const auto add = [&](const std::string& name, bool alias) {
    if (name == safetensors::metadata_key || (alias && !safetensors::may_be_alias(name)))
      fail_id(ErrorCode::invalid_argument, name, "the format reserves this name");
    if (!is_alias.emplace(name, alias).second || (alias && metadata.contains(name)))
      fail_id(ErrorCode::duplicate_id, name, "this name is given twice");
  };
  for (const TensorSpec& tensor : tensors) {
    add(tensor.name, false);
    for (const std::string& alias : tensor.aliases) add(alias, true);
  }
  for (const auto& [key, value] : metadata) {
    if (safetensors::may_be_alias(key) && is_alias.contains(value)) {
      fail_id(ErrorCode::invalid_argument, value,
              "as the value of the metadata {}, it would be read as a tied weight", in_quotes(key));
    }
  }
}

std::uint64_t size_of(const TensorSpec& tensor) {
  return store::concerning(tensor.name,
                           [&] { return bytes_of(tensor.dtype, count_of(tensor.shape)); });
}

/// In the order given, as transformers does.
std::vector<std::span<TensorSpec>> cut_into_shards(std::span<TensorSpec> rest,
                                                   std::uint64_t shard_size) {
  if (shard_size == 0) fail(ErrorCode::invalid_argument, "the size of a shard cannot be 0");
  std::vector<std::span<TensorSpec>> shards;
  do {
    std::size_t count = 0;
    for (std::uint64_t bytes = 0; count < rest.size(); ++count) {
      bytes += size_of(rest[count]);
      if (count > 0 && bytes > shard_size) break;
    }
    shards.push_back(rest.first(count));
    rest = rest.subspan(count);
  } while (!rest.empty());
  return shards;
}

}  // namespace

class SafetensorsWriter::Impl {
 public:
  Impl(const std::filesystem::path& out, std::vector<TensorSpec> tensors,
       const SaveOptions& options)
      : engine_(options.memory, options.memory / 2, options.io), publisher_(engine_, out) {
    check_names(tensors, options.metadata);
    const auto shards =
        cut_into_shards(tensors, publisher_.is_one_file() ? UINT64_MAX : options.shard_size);
    for (const std::span<TensorSpec> shard : shards) {
      files_.push_back(publisher_.file_name(files_.size(), shards.size()));
      begin_file(files_.back(), shard, options.metadata);
    }
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { engine_.operations.drain(); }

  void write(const std::string& name, const ConstTensorView& values, std::uint64_t first) {
    engine_.home.require();
    const std::shared_lock open(finish_mutex_);
    check();
    const auto found = slot_named_.find(name);
    if (found == slot_named_.end())
      fail(ErrorCode::unknown_id, "it is not among the tensors that the writer was given");
    Slot& slot = *found->second;
    safetensors::select_range(slot.entry.shape, {first, values.count()});
    if (values.shape.size() > 1 && values.count() == count_of(slot.entry.shape) &&
        values.shape != slot.entry.shape) {
      fail(ErrorCode::invalid_argument, "it is {}, but the values are {}",
           describe(slot.entry.dtype, slot.entry.shape), describe(values.dtype, values.shape));
    }
    const Converter converter(values.dtype, slot.entry.dtype);
    const std::uint64_t offset = slot.offset + converter.units_in(first) * converter.to_bytes();
    if (converter.units_in(values.count()) == 0) return;
    engine_.admit(values.place, values.data, values.bytes());
    {
      const std::lock_guard lock(mutex_);
      slot.written.add(first, first + values.count());
    }
    aio::Movement movement{Direction::write};
    movement.add_whole(values.place, values.data, values.bytes(), 0);
    movement.step = [&](std::vector<aio::Slice> slices) {
      return take({slot.draft, offset, &converter}, std::move(slices));
    };
    fatally([&] { engine_.start(std::move(movement)).wait(); });
  }

  void finish() {
    engine_.home.require();
    const std::lock_guard closing(finish_mutex_);
    engine_.operations.drain();
    check();
    for (const Slot& slot : slots_) {
      const std::uint64_t missing = slot.written.first_missing();
      if (missing == count_of(slot.entry.shape)) continue;
      fail_id(ErrorCode::invalid_state, slot.entry.name, "its element {} of {} is not written yet",
              missing, count_of(slot.entry.shape));
    }
    fatally([&] {
      for (const Draft& draft : drafts_) store::sync_file(engine_, draft.buffered);
      drafts_.clear();
      publisher_.publish(files_, shard_of_, total_size_);
    });
    failure_ = std::make_exception_ptr(Error(ErrorCode::invalid_state, "the writer has finished"));
  }

 private:
  struct Destination {
    const Draft* draft;
    std::uint64_t offset;
    const Converter* converter;
  };

  void begin_file(const std::string& name, std::span<TensorSpec> tensors, TextMap metadata) {
    // The widest types go first, so that every tensor is aligned for those who map the file.
    std::ranges::sort(tensors, std::greater(), [](const TensorSpec& tensor) {
      return std::pair<unsigned, std::string_view>(bits_of(tensor.dtype), tensor.name);
    });
    metadata.emplace("format", "pt");  // transformers asks for it.
    std::vector<Entry> entries;
    std::uint64_t size = 0;
    for (const TensorSpec& tensor : tensors) {
      entries.push_back({tensor.name, tensor.dtype, tensor.shape, size, size + size_of(tensor)});
      size = entries.back().end;
      for (const std::string& alias : tensor.aliases) metadata[alias] = tensor.name;
    }
    const std::string header = safetensors::encode_header(entries, metadata);
    const std::filesystem::path path = publisher_.draft(name);
    drafts_.push_back({{path, O_WRONLY | O_CREAT | O_EXCL}, {path, O_WRONLY | O_DIRECT}});
    const Draft& draft = drafts_.back();
    const int error = engine_.disk.backend().reserve(draft.direct, 0, header.size() + size);
    if (error != 0 && error != EOPNOTSUPP)
      throw system_error(error, fmt::format("reserve {} in", format_size(size)), path);
    const aio::FileRange start{&draft.buffered, 0, aio::as_source(header.data()), header.size()};
    aio::run_blocking(engine_.disk.transfer(Direction::write, start));

    for (std::size_t index = 0; index < tensors.size(); ++index) {
      slots_.push_back({&draft, header.size() + entries[index].begin, entries[index]});
      slot_named_[tensors[index].name] = &slots_.back();
      for (const std::string& alias : tensors[index].aliases) slot_named_[alias] = &slots_.back();
      shard_of_[tensors[index].name] = name;
    }
    total_size_ += size;
  }

  /// Ends once the slices are in staging. They are adjacent, and tagged with their first byte.
  Task take(Destination to, std::vector<aio::Slice> slices) {
    const aio::Slice& front = slices.front();
    const std::size_t from_bytes = to.converter->from_bytes();
    const std::size_t to_bytes = to.converter->to_bytes();
    const std::uint64_t start = to.offset + front.tag / from_bytes * to_bytes;
    const std::uint64_t end =
        to.offset + (slices.back().tag + slices.back().size) / from_bytes * to_bytes;
    const std::uint64_t base = round_down(start);
    const std::size_t run = engine_.run_size();
    const auto job = [&](std::size_t index) {
      const std::uint64_t first = std::max(start, base + index * run);
      return take_run({to.draft, first, to.converter},
                      front.memory + (first - start) / to_bytes * from_bytes,
                      std::min(end, base + (index + 1) * run) - first);
    };
    co_await engine_.workers.for_each(divide_up(end - base, run), engine_.workers.count(), job);
  }

  Task take_run(Destination to, const std::byte* from, std::size_t size) {
    const std::size_t lead = to.offset % block_bytes;
    aio::Lease staging = co_await engine_.pool.stage(lead + size);
    const aio::IeeeScope ieee;
    to.converter->run(from, staging.data() + lead, size / to.converter->to_bytes());
    engine_.operations.launch(flush(*to.draft, to.offset, size, std::move(staging))).detach();
  }

  Task flush(const Draft& draft, std::uint64_t start, std::size_t size, aio::Lease staging) {
    const std::uint64_t end = start + size;
    const std::uint64_t first_block = std::min(round_up(start), end);
    const std::uint64_t last_block = std::max(round_down(end), first_block);
    aio::Join join(engine_.workers);
    const auto write_part = [&](const aio::File& file, std::uint64_t from, std::uint64_t to) {
      if (from == to) return;
      std::byte* data = staging.data() + (from - round_down(start));
      join.start(engine_.disk.transfer(Direction::write, {&file, from, data, to - from}));
    };
    write_part(draft.buffered, start, first_block);
    write_part(draft.direct, first_block, last_block);
    write_part(draft.buffered, last_block, end);
    co_await join;
  }

  /// If `action` fails, the drafts are not to be trusted, and every later call fails too.
  template <class Action>
  void fatally(Action action) {
    try {
      action();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      throw;
    }
  }

  void check() {
    fatally([this] { engine_.operations.report_failure(); });
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  aio::Engine engine_;
  safetensors::Publisher publisher_;
  std::vector<std::string> files_;
  std::deque<Draft> drafts_;
  std::deque<Slot> slots_;
  std::unordered_map<std::string, Slot*> slot_named_;
  TextMap shard_of_;
  std::uint64_t total_size_ = 0;

  std::shared_mutex finish_mutex_;
  std::mutex mutex_;  // For what the slots have had written, and for `failure_`.
  std::exception_ptr failure_;
};

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& out,
                                     std::vector<TensorSpec> tensors, const SaveOptions& options)
    : impl_(aio::make_process_bound<Impl>(out, std::move(tensors), options)) {}

void SafetensorsWriter::write(const std::string& name, const ConstTensorView& values,
                              std::uint64_t first) {
  // An error of the disk may be that of an earlier write, so it names only its file.
  try {
    impl_->write(name, values, first);
  } catch (const Error& error) {
    if (!error.file().empty()) throw;
    throw error.concerning(name);
  }
}

void SafetensorsWriter::finish() { impl_->finish(); }

}  // namespace swapline
