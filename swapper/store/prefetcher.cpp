#include "swapper/store/prefetcher.hpp"

#include <algorithm>

namespace swapline::store {

void Prefetcher::request(const Version& version) {
  const std::uint64_t bytes = version.record->bytes();
  if (bytes == 0 || bytes > engine_.pool.holding_size()) return;
  {
    const std::lock_guard lock(mutex_);
    if (const auto known = by_id_.find(version.record->id); known != by_id_.end()) {
      // Asked for again, it is wanted again, and goes to the back of its list.
      Entries& list = known->second->fetched->memory ? started_ : queued_;
      known->second->serial = next_serial_++;
      list.splice(list.end(), list, known->second);
    } else {
      queued_.push_back({std::make_shared<Fetched>(Fetched{version}), next_serial_++});
      by_id_.emplace(version.record->id, std::prev(queued_.end()));
    }
  }
  advance();
}

std::shared_ptr<Fetched> Prefetcher::claim(const TensorRecord& record, bool keep) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(record.id);
  if (found == by_id_.end()) return nullptr;
  const Entry entry = *found->second;
  skipped_below_ = std::max(skipped_below_, entry.serial);
  const bool usable = entry.fetched->memory && entry.fetched->version.record.get() == &record;
  if (!keep || !usable) erase(found->second);
  return usable ? entry.fetched : nullptr;
}

void Prefetcher::forget(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto found = by_id_.find(id); found != by_id_.end()) erase(found->second);
}

void Prefetcher::clear() {
  const std::lock_guard lock(mutex_);
  by_id_.clear();
  started_.clear();
  queued_.clear();
}

void Prefetcher::erase(Entries::iterator entry) {
  by_id_.erase(entry->fetched->version.record->id);
  (entry->fetched->memory ? started_ : queued_).erase(entry);
}

void Prefetcher::advance() {
  const std::lock_guard lock(mutex_);
  while (!queued_.empty()) {
    Entry& next = queued_.front();
    if (next.serial < skipped_below_) {
      erase(queued_.begin());
    } else if (aio::Lease memory = engine_.pool.hold(next.fetched->version.record->bytes())) {
      next.fetched->memory = std::move(memory);
      start(next.fetched, Urgency::ahead);
      started_.splice(started_.end(), queued_, queued_.begin());
    } else if (!started_.empty() && started_.front().serial < skipped_below_) {
      erase(started_.begin());
    } else {
      return;
    }
  }
}

std::shared_ptr<Fetched> Prefetcher::fetch_now(const Version& version, aio::Lease memory) {
  auto fetched = std::make_shared<Fetched>(Fetched{version, std::move(memory)});
  start(fetched, Urgency::demand);
  return fetched;
}

void Prefetcher::start(const std::shared_ptr<Fetched>& fetched, Urgency urgency) {
  fetched->reader = std::make_shared<aio::Operation>();
  fetched->reader->reported = true;  // A failure matters only to whoever claims it.
  engine_.operations.launch(read(fetched, urgency), fetched->reader).detach();
}

aio::Task Prefetcher::read(std::shared_ptr<Fetched> fetched, Urgency urgency) {
  const Version& version = fetched->version;
  if (version.writer) co_await version.writer->completion.resume_on(engine_.workers);
  std::vector<Piece> pieces;
  for (const ExtentRef& extent : version.record->extents) {
    pieces.push_back({fetched->memory.data() + pieces.size() * piece_bytes, extent->size,
                      &version.record->id, extent.get()});
  }
  co_await io_.read(std::move(pieces), urgency);
}

}  // namespace swapline::store
