#pragma once

#include <mutex>

#include "aio/seams.hpp"
#include "tests/simulator/medium.hpp"

namespace swapline::simulator {

/// How often things happened, by name.
using Tally = std::map<std::string, std::uint64_t>;

/// What goes wrong from one opening of a store to its end. Rates are "one in", and 0 is never.
struct Hazards {
  std::uint64_t hiccups = 0;          // Short, interrupted and late completions.
  std::uint64_t failed_requests = 0;  // EIO and ENOSPC.
  std::uint64_t failed_calls = 0;     // Of syncs, renames, removals and growth.
  std::uint64_t full_disk = 0;        // Of growth alone.
  std::uint64_t lies =
      0;  // Torn, lost and misdirected writes, and wrong reads, that report success.
  std::uint64_t fuse = 0;             // The process dies at this event.
  bool fuse_counts_requests = false;  // Otherwise only calls, which is where checkpoints happen.
  aio::Route route = aio::Route::queue;

  static Hazards invent(Dice& dice, bool with_lies);
};

/// A backend over a `Medium` that goes wrong by a seed. Thread-safe.
///
/// A process that has died is played by a disk on which everything fails and nothing has an effect.
class FaultyDisk {
 public:
  FaultyDisk(const fs::path& root, std::uint64_t seed, Tally& tally)
      : medium(root), dice_(seed), tally_(tally) {}

  std::shared_ptr<const aio::Seams> seams();

  /// Begins a process's life. Nothing may be open.
  void arm(const Hazards& hazards);
  void kill();
  void cut_power();  // Nothing may be open.

  /// Whether the disk has given cause for such an error.
  bool explains(ErrorCode code);
  bool is_damaged(const fs::path& path);

  Medium medium;  // For use while nothing is open.

 private:
  class Backend;

  std::int64_t perform(const aio::Request& request);
  std::int64_t lie(const aio::Request& request);
  int sync(const fs::path& path);
  int call(std::string_view verb, const std::function<int()>& effect, bool grows = false);
  bool dies_now(bool is_request);
  int report(int error, std::string_view verb);

  std::mutex mutex_;
  Dice dice_;
  Tally& tally_;
  Hazards hazards_;
  bool dead_ = false;
  bool has_failed_ = false;
  bool has_lied_ = false;
};

}  // namespace swapline::simulator
