#include "aio/free_ranges.hpp"

#include <algorithm>

#include "aio/alignment.hpp"

namespace swapline::aio {
namespace {

std::uint64_t whole_blocks(std::uint64_t start, std::uint64_t end) {
  return std::max(round_down(end), round_up(start)) - round_up(start);
}

}  // namespace

void FreeRanges::give(std::uint64_t offset, std::uint64_t size) {
  if (size == 0) return;
  std::uint64_t start = offset;
  std::uint64_t end = offset + size;
  auto next = ranges_.lower_bound(start);
  if (next != ranges_.end() && next->first == end) {
    end = next->second;
    next = erase(next);
  }
  if (next != ranges_.begin() && std::prev(next)->second == start) {
    start = std::prev(next)->first;
    erase(std::prev(next));
  }
  insert(start, end);
}

std::optional<std::uint64_t> FreeRanges::take(std::uint64_t size) {
  const auto best = by_size_.lower_bound({size, 0});
  if (best == by_size_.end()) return std::nullopt;
  const auto range = ranges_.find(best->second);
  const auto [start, end] = *range;
  erase(range);
  const std::uint64_t offset = round_up(start);
  insert(start, offset);
  insert(offset + size, end);
  return offset;
}

std::uint64_t FreeRanges::take_tail(std::uint64_t end) {
  if (ranges_.empty() || ranges_.rbegin()->second != end) return end;
  const std::uint64_t start = ranges_.rbegin()->first;
  erase(std::prev(ranges_.end()));
  insert(start, round_up(start));
  return round_up(start);
}

void FreeRanges::insert(std::uint64_t start, std::uint64_t end) {
  if (start == end) return;
  ranges_.emplace(start, end);
  const std::uint64_t size = whole_blocks(start, end);
  if (size > 0) by_size_.emplace(size, start);
  total_ += size;
}

FreeRanges::Ranges::iterator FreeRanges::erase(Ranges::iterator range) {
  const std::uint64_t size = whole_blocks(range->first, range->second);
  by_size_.erase({size, range->first});
  total_ -= size;
  return ranges_.erase(range);
}

}  // namespace swapline::aio
