#include "aio/backlog.hpp"

#include <algorithm>

namespace swapline::aio {

void Backlog::add(Entry& entry) {
  entry.lane = &lanes_[{entry.file->device(), entry.direction}];
  entry.bytes_counted = entry.size;
  entry.lane->waiting.push_back(&entry);
  entry.lane->bytes_waiting += entry.size;
}

void Backlog::take(std::vector<Request*>& batch) {
  for (; vacancies_ > 0; --vacancies_) {
    Lane* next = nullptr;
    for (auto& [key, lane] : lanes_) {
      const bool has_enough = lane.bursts.is_bursty() &&
                              lane.bytes_in_flight > std::max(least_in_flight, lane.bytes_waiting);
      if (lane.waiting.empty() || has_enough) continue;
      if (next == nullptr || lane.bytes_in_flight < next->bytes_in_flight) next = &lane;
    }
    if (next == nullptr) return;
    Entry* const entry = next->waiting.front();
    next->waiting.pop_front();
    next->bytes_waiting -= entry->bytes_counted;
    next->bytes_in_flight += entry->bytes_counted;
    batch.push_back(entry);
  }
}

bool Backlog::has_bursty_lane(Direction direction, std::uint64_t least_queued) const {
  return std::ranges::any_of(lanes_, [=](const auto& entry) {
    const auto& [key, lane] = entry;
    return key.second == direction && lane.bursts.is_bursty() &&
           lane.bytes_waiting + lane.bytes_in_flight >= least_queued;
  });
}

void Backlog::land(const Entry& entry, BurstMeter::Time now) {
  Lane& lane = *entry.lane;
  lane.bytes_in_flight -= entry.bytes_counted;
  lane.bursts.note(now, entry.bytes_counted, lane.bytes_in_flight);
  ++vacancies_;
}

}  // namespace swapline::aio
