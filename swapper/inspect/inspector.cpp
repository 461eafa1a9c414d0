#include <fmt/format.h>

#include <algorithm>

#include "aio/async/workers.hpp"
#include "aio/fail.hpp"
#include "aio/fork.hpp"
#include "swapper/inspect/numbers.hpp"
#include "swapper/inspect/sweep.hpp"
#include "swapper/inspect/tally.hpp"

namespace swapline::inspect {
namespace {

constexpr unsigned most_bins = 1000;

std::span<const SwapInfo> parts_of(const SwapInfo& info) {
  return info.members.empty() ? std::span(&info, 1) : std::span(info.members);
}

std::string why_unread(const Field& field) {
  if (!field.unread.empty() || numbers_per_element(field.dtype) > 0) return field.unread;
  return fmt::format("{} is a packed type, whose values are not decoded", name_of(field.dtype));
}

/// The statistics that are wanted, and the arrays that go into each.
class Census {
 public:
  Census(Source& source, const Settings& settings) : source_(source), settings_(settings) {}

  void add(const SwapInfo& whole) {
    const auto own = static_cast<std::ptrdiff_t>(results_.size());
    for (const SwapInfo& part : parts_of(whole)) {
      Array& array = arrays_.emplace_back(Array{part.id, part.count});
      for (const Field& field : source_.fields(part)) {
        auto result = std::ranges::find(results_.begin() + own, results_.end(), field.name,
                                        &Statistics::field);
        if (result == results_.end()) result = results_.insert(result, {whole.id, field.name});
        if (result->unread.empty()) result->unread = why_unread(field);
        if (result->outdated.empty()) result->outdated = field.outdated;
        array.columns.push_back({field.name, field.dtype, routes_.size()});
        routes_.push_back({static_cast<std::size_t>(result - results_.begin()),
                           whole.members.empty() ? 0 : part.offset, field.scale});
      }
    }
  }

  std::vector<Statistics> take(unsigned bins) {
    for (Array& array : arrays_) {
      std::erase_if(array.columns, [this](const Array::Column& column) {
        return !results_[routes_[column.tag].result].unread.empty();
      });
    }
    std::vector<Tally> tallies(results_.begin(), results_.end());
    pass(0, bins > 0 ? 2 : 1,
         [&](std::size_t result, std::span<double> numbers, std::uint64_t first, unsigned each) {
           tallies[result].add(numbers, first, each);
         });
    for (Tally& tally : tallies) tally.finish();
    if (bins == 0) return std::move(results_);
    for (Statistics& result : results_) {
      if (!std::isnan(result.min)) result.histogram.resize(result.min < result.max ? bins : 1);
    }
    pass(1, 2, [&](std::size_t result, std::span<double> numbers, std::uint64_t, unsigned) {
      add_to_histogram(results_[result], numbers);
    });
    return std::move(results_);
  }

 private:
  struct Route {
    std::size_t result;
    std::uint64_t offset;
    float scale;
  };

  template <class Take>
  void pass(unsigned index, unsigned passes, Take take_block) {
    Settings reporting;
    reporting.progress = [&](std::uint64_t done, std::uint64_t total) {
      if (settings_.progress) settings_.progress(index * total + done, passes * total);
    };
    const std::array sources = {&source_};
    sweep(sources, arrays_, settings_.memory / 2, reporting, [&](const Stretch& stretch) {
      const Route& route = routes_[stretch.column->tag];
      const unsigned each = numbers_per_element(stretch.column->dtype);
      alignas(64) std::array<double, number_block> block;
      for (std::uint64_t at = 0; at < stretch.count * each; at += number_block) {
        const std::span numbers(block.data(), std::min(number_block, stretch.count * each - at));
        widen(stretch.column->dtype, route.scale, stretch.data[0], at, numbers);
        take_block(route.result, numbers, (route.offset + stretch.first) * each + at, each);
      }
    });
  }

  Source& source_;
  const Settings& settings_;
  std::vector<Statistics> results_;
  std::vector<Array> arrays_;
  std::vector<Route> routes_;
};

void append_values(std::vector<long double>& values, Source& source, const SwapInfo& part,
                   const std::string& name, std::uint64_t first, std::uint64_t count) {
  const std::vector<Field> fields = source.fields(part);
  const auto field = std::ranges::find(fields, name, &Field::name);
  if (field == fields.end())
    fail_id(ErrorCode::invalid_argument, part.id, "it has no field {}", in_quotes(name));
  if (const std::string reason = why_unread(*field); !reason.empty())
    fail_id(ErrorCode::unavailable, part.id, "{}", reason);
  std::vector<std::byte> bytes(bytes_of(field->dtype, count));
  source.read({{part.id, name, {bytes.data(), field->dtype, {count}}, first}});
  const aio::IeeeScope ieee;
  for (std::uint64_t at = 0; at < count * numbers_per_element(field->dtype); ++at)
    values.push_back(widen_exactly(field->dtype, field->scale, bytes.data(), at));
}

}  // namespace

struct Inspector::Impl {
  Settings settings;
  std::unique_ptr<Source> source;
};

Inspector::Inspector(const Target& target, const Settings& settings) {
  check_memory(settings);
  impl_ = aio::make_process_bound<Impl>(
      Impl{settings, open_source(target, View::latest, settings.memory / 2, settings.io)});
}

std::optional<StoreSummary> Inspector::summary() const { return impl_->source->summary(); }

void Inspector::for_each(const std::function<void(const SwapInfo&)>& visit) const {
  impl_->source->for_each(visit);
}

SwapInfo Inspector::info(const SwapId& id) const { return impl_->source->info(id.text()); }

std::vector<Statistics> Inspector::statistics(const SwapId& id, unsigned bins) const {
  if (bins > most_bins)
    fail(ErrorCode::invalid_argument, "a histogram has at most {} bins, not {}", most_bins, bins);
  Census census(*impl_->source, impl_->settings);
  census.add(info(id));
  return census.take(bins);
}

std::vector<Statistics> Inspector::statistics_of_all(const IdFilter& wanted) const {
  Census census(*impl_->source, impl_->settings);
  impl_->source->for_each_array(wanted, [&](const SwapInfo& info) { census.add(info); });
  return census.take(0);
}

std::vector<long double> Inspector::values(const SwapId& id, const std::string& field,
                                           std::uint64_t first, std::uint64_t count) const {
  const SwapInfo whole = info(id);
  if (first > whole.count || count > whole.count - first) {
    fail_id(ErrorCode::invalid_argument, whole.id,
            "{} elements from index {} pass the end of its {}", count, first, whole.count);
  }
  std::vector<long double> values;
  for (const SwapInfo& part : parts_of(whole)) {
    const std::uint64_t offset = whole.members.empty() ? 0 : part.offset;
    const std::uint64_t start = std::max(first, offset);
    const std::uint64_t end = std::min(first + count, offset + part.count);
    if (start < end)
      append_values(values, *impl_->source, part, field, start - offset, end - start);
  }
  return values;
}

}  // namespace swapline::inspect
