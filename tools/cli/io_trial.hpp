#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "swapline/store.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/workload.hpp"

namespace swapline::cli {

/// Times a scratch store on one set of tensors. They pass through one buffer in rounds, so the set
/// may be larger than memory. Filling and checking that buffer is not timed; everything read is
/// checked against what was written.
class IoTrial {
 public:
  struct Settings {
    StoreOptions store;
    std::uint64_t tensor_size;
    std::uint64_t tensor_count;
    Place place;
    bool unaligned;
  };

  IoTrial(const Settings& settings, ProgressBar& progress);

  /// Writes this share of the tensors while reading the rest, and returns bytes a second. It counts
  /// as one unit of progress.
  double bandwidth(std::string_view label, double written_share);

  void erase_all();

  /// Seconds for one tensor at a time, with nothing else in flight; sorted.
  std::vector<double> latencies(bool writing);

  std::string backend() const { return store_.report().backend; }

 private:
  /// Consecutive tensors, and the buffer's slot for the first.
  struct Stretch {
    std::uint64_t first = 0;
    std::uint64_t count = 0;
    std::uint64_t slot = 0;
  };

  double time_round(Stretch written, Stretch read);
  void fill(Stretch stretch, bool with_data) const;
  void verify(Stretch stretch) const;
  template <class Item>
  std::vector<Item> items_of(Stretch stretch) const;
  std::size_t offset_of(std::uint64_t slot) const {
    return (settings_.unaligned ? 1 : 0) + slot * settings_.tensor_size;
  }

  Settings settings_;
  ProgressBar& progress_;
  std::uint64_t slots_;
  Buffer buffer_;
  Store store_;
};

}  // namespace swapline::cli
