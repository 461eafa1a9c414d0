#include "tools/cli/io_trial.hpp"

#include <algorithm>
#include <cstring>

#include "aio/alignment.hpp"
#include "aio/fail.hpp"

namespace swapline::cli {
namespace {

constexpr std::uint64_t largest_round = 2_GiB;
constexpr std::uint64_t most_tensors_in_round = 1U << 20U;
constexpr std::uint64_t batch_bytes = 16_MiB;

/// The bytes that belong at `position` of all tensors laid end to end.
void make_pattern(std::uint64_t position, std::span<std::byte> out) {
  std::vector<std::uint64_t> words(out.size() / 8 + 2);
  std::uint64_t index = position / 8;
  for (std::uint64_t& word : words) word = random_word(index++);
  std::memcpy(out.data(), reinterpret_cast<const std::byte*>(words.data()) + position % 8,
              out.size());
}

SwapId id_of(std::uint64_t tensor) { return fmt::format("tensor.{}", tensor); }

}  // namespace

IoTrial::IoTrial(const Settings& settings, ProgressBar& progress)
    : settings_(settings),
      progress_(progress),
      slots_(std::min(settings.tensor_count,
                      std::clamp<std::uint64_t>(largest_round / settings.tensor_size, 2,
                                                most_tensors_in_round))),
      buffer_(settings.place, offset_of(slots_)),
      store_(settings.store) {}

void IoTrial::fill(Stretch stretch, bool with_data) const {
  const std::uint64_t size = settings_.tensor_size;
  buffer_.visit(offset_of(stretch.slot), stretch.count * size, true,
                [&](std::size_t offset, std::span<std::byte> part) {
                  with_data ? make_pattern(stretch.first * size + offset, part)
                            : void(std::ranges::fill(part, std::byte{0}));
                });
}

void IoTrial::verify(Stretch stretch) const {
  const std::uint64_t size = settings_.tensor_size;
  buffer_.visit(offset_of(stretch.slot), stretch.count * size, false,
                [&](std::size_t offset, std::span<std::byte> part) {
                  std::vector<std::byte> expected(part.size());
                  make_pattern(stretch.first * size + offset, expected);
                  if (std::memcmp(expected.data(), part.data(), part.size()) == 0) return;
                  const std::size_t wrong =
                      offset + (std::ranges::mismatch(part, expected).in1 - part.begin());
                  fail_id(ErrorCode::corrupt, id_of(stretch.first + wrong / size).text(),
                          "it came back different from what was written");
                });
}

template <class Item>
std::vector<Item> IoTrial::items_of(Stretch stretch) const {
  std::vector<Item> items;
  for (std::uint64_t index = 0; index < stretch.count; ++index) {
    const TensorView view{buffer_.data() + offset_of(stretch.slot + index),
                          DType::u8,
                          {settings_.tensor_size},
                          settings_.place};
    items.push_back({id_of(stretch.first + index), view});
  }
  return items;
}

double IoTrial::time_round(Stretch written, Stretch read) {
  fill(written, true);
  fill(read, false);
  const std::vector<PutItem> puts = items_of<PutItem>(written);
  const std::vector<GetItem> gets = items_of<GetItem>(read);
  const std::size_t batch = divide_up(batch_bytes, settings_.tensor_size);
  const auto batch_of = [batch](const auto& items, std::size_t at) {
    return std::span(items).subspan(at, std::min(batch, items.size() - at));
  };

  const Stopwatch stopwatch;
  std::vector<Transfer> transfers;
  for (std::size_t at = 0; at < std::max(puts.size(), gets.size()); at += batch) {
    if (at < puts.size()) transfers.push_back(store_.put(batch_of(puts, at)));
    if (at < gets.size()) transfers.push_back(store_.get(batch_of(gets, at)));
  }
  for (const Transfer& transfer : transfers) transfer.wait();
  const double seconds = stopwatch.seconds();
  verify(read);
  return seconds;
}

double IoTrial::bandwidth(std::string_view label, double written_share) {
  const auto total = static_cast<double>(settings_.tensor_count);
  double seconds = 0;
  for (std::uint64_t first = 0; first < settings_.tensor_count; first += slots_) {
    const std::uint64_t count = std::min(slots_, settings_.tensor_count - first);
    const auto written = static_cast<std::uint64_t>(static_cast<double>(count) * written_share);
    progress_.begin(label, static_cast<double>(count) / total);
    seconds += time_round({first, written}, {first + written, count - written, written});
  }
  return total * static_cast<double>(settings_.tensor_size) / seconds;
}

void IoTrial::erase_all() {
  for (std::uint64_t tensor = 0; tensor < settings_.tensor_count; ++tensor)
    store_.erase(id_of(tensor));
}

std::vector<double> IoTrial::latencies(bool writing) {
  constexpr std::size_t least_samples = 3;
  constexpr std::size_t most_samples = 1000;
  constexpr double enough_seconds = 0.3;
  progress_.begin("timing single tensors", 0);
  std::vector<double> samples;
  const Stopwatch stopwatch;
  while (samples.size() < least_samples ||
         (samples.size() < most_samples && stopwatch.seconds() < enough_seconds)) {
    const Stretch one{random_word(samples.size()) % settings_.tensor_count, 1};
    samples.push_back(writing ? time_round(one, {}) : time_round({}, one));
  }
  std::ranges::sort(samples);
  return samples;
}

}  // namespace swapline::cli
