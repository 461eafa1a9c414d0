#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "swapper/store/catalog.hpp"
#include "swapper/store/piece_io.hpp"

namespace swapline::store {

/// A whole tensor in the pool, valid once `reader` has ended well.
struct Fetched {
  Version version;
  aio::Lease memory{};
  std::shared_ptr<aio::Operation> reader{};
};

/// Reads tensors into the pool before they are asked for. Thread-safe.
class Prefetcher {
 public:
  Prefetcher(aio::Engine& engine, PieceIo& io) : engine_(engine), io_(io) {}

  /// Queues a read, unless the tensor could never fit.
  void request(const Version& version);

  /// The prefetch of `record`, if it has started. Unless `keep`, it is the caller's from now on.
  std::shared_ptr<Fetched> claim(const TensorRecord& record, bool keep);

  /// Starts to read into `memory`, outside the queue.
  std::shared_ptr<Fetched> fetch_now(const Version& version, aio::Lease memory);

  void forget(const std::string& id);
  void clear();

  /// Starts the queued reads that there is now room for.
  void advance();

 private:
  struct Entry {
    std::shared_ptr<Fetched> fetched;
    std::uint64_t serial;
  };
  using Entries = std::list<Entry>;

  void start(const std::shared_ptr<Fetched>& fetched, Urgency urgency);
  aio::Task read(std::shared_ptr<Fetched> fetched, Urgency urgency);
  void erase(Entries::iterator entry);

  aio::Engine& engine_;
  PieceIo& io_;
  std::mutex mutex_;
  Entries started_;  // Both in the order of the requests.
  Entries queued_;
  std::unordered_map<std::string_view, Entries::iterator> by_id_;
  std::uint64_t next_serial_ = 0;
  std::uint64_t skipped_below_ = 0;  // The reader has gone past the entries before this.
};

}  // namespace swapline::store
