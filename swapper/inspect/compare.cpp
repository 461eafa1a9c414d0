#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>
#include <unordered_map>

#include "aio/fail.hpp"
#include "swapper/inspect/numbers.hpp"
#include "swapper/inspect/sweep.hpp"

namespace swapline::inspect {
namespace {

/// One field that both sides have.
struct Pairing {
  Difference difference;
  std::array<float, 2> scales;
  double squares = 0;  // Of the first side's values.
  double squared_difference = 0;
};

std::string extent_of(const SwapInfo& info) {
  std::string shape = fmt::format("[{}]", fmt::join(info.shape, ", "));
  if (info.count == count_of(info.shape)) return shape;
  return fmt::format("{} elements from {} of {}", info.count, info.first, shape);
}

template <class Value>
std::string contrast(std::string_view what, const Value& first, const Value& second) {
  return fmt::format("{}: {} in the first, {} in the second", what, first, second);
}

class Comparer {
 public:
  Comparer(Source& first, Source& second, const CompareOptions& options)
      : sides_{&first, &second}, options_(options) {}

  Comparison run(const Settings& settings) {
    if (!options_.wanted && options_.fields.empty()) compare_summaries();
    pair_ids();
    for (const std::string& field : options_.fields) {
      if (!fields_seen_.contains(field))
        fail(ErrorCode::invalid_argument, "no ID on both sides has a field {}", in_quotes(field));
    }
    sweep(sides_, arrays_, settings.memory / 4, settings,
          [this](const Stretch& stretch) { compare_values(stretch); });
    result_.fields = pairings_.size();
    for (Pairing& pairing : pairings_) {
      if (pairing.difference.differing == 0) continue;
      if (pairing.squared_difference > 0)
        pairing.difference.relative = std::sqrt(pairing.squared_difference / pairing.squares);
      result_.differences.push_back(std::move(pairing.difference));
    }
    return std::move(result_);
  }

 private:
  void mismatch(const std::string& id, const std::string& field, std::string what) {
    result_.differences.push_back({id, field, std::move(what)});
  }

  void compare_summaries() {
    const std::optional<StoreSummary> first = sides_[0]->summary();
    const std::optional<StoreSummary> second = sides_[1]->summary();
    if (!first || !second) return;
    if (first->manifest.step != second->manifest.step)
      mismatch("", "", contrast("step", first->manifest.step, second->manifest.step));
    const auto rules = [](const StoreSummary& summary) {
      return in_quotes(fmt::to_string(fmt::join(summary.rules, ", ")));
    };
    if (first->rules != second->rules)
      mismatch("", "", contrast("rules", rules(*first), rules(*second)));
    const std::array scales = {sides_[0]->loss_scale().value_or(1),
                               sides_[1]->loss_scale().value_or(1)};
    if (scales[0] != scales[1]) mismatch("", "", contrast("loss scale", scales[0], scales[1]));
    if (sides_[0]->extra() != sides_[1]->extra()) mismatch("", "", "the extras differ");
  }

  void pair_ids() {
    std::unordered_map<std::string, bool> is_paired;  // The second side's IDs.
    sides_[1]->for_each_array(options_.wanted,
                              [&](const SwapInfo& info) { is_paired[info.id] = false; });
    sides_[0]->for_each_array(options_.wanted, [&](const SwapInfo& info) {
      const auto other = is_paired.find(info.id);
      if (other == is_paired.end()) return mismatch(info.id, "", "only in the first");
      other->second = true;
      pair_fields(info, sides_[1]->info(info.id));
    });
    sides_[1]->for_each_array(options_.wanted, [&](const SwapInfo& info) {
      if (!is_paired.at(info.id)) mismatch(info.id, "", "only in the second");
    });
    if (options_.wanted && is_paired.empty() && result_.differences.empty())
      fail(ErrorCode::unknown_id, "no ID on either side passes the filter");
  }

  void pair_fields(const SwapInfo& first, const SwapInfo& second) {
    if (std::tie(first.shape, first.first, first.count) !=
        std::tie(second.shape, second.first, second.count)) {
      return mismatch(first.id, "", contrast("shape", extent_of(first), extent_of(second)));
    }
    if (options_.fields.empty() && first.steps != second.steps)
      mismatch(first.id, "", contrast("steps", first.steps, second.steps));
    if (options_.fields.empty() && first.aliases != second.aliases)
      mismatch(first.id, "", "it is tied to other IDs");
    const std::vector<Field> own = wanted_fields(0, first);
    std::vector<Field> others = wanted_fields(1, second);
    arrays_.push_back({first.id, first.count});
    for (const Field& field : own) {
      const auto other = std::ranges::find(others, field.name, &Field::name);
      if (other == others.end()) {
        mismatch(first.id, field.name, "only in the first");
        continue;
      }
      pair(arrays_.back(), field, *other);
      others.erase(other);
    }
    for (const Field& field : others) mismatch(first.id, field.name, "only in the second");
  }

  std::vector<Field> wanted_fields(std::size_t side, const SwapInfo& info) {
    std::vector<Field> fields = sides_[side]->fields(info);
    if (options_.fields.empty()) return fields;
    std::erase_if(fields, [this](const Field& field) {
      return !std::ranges::contains(options_.fields, field.name);
    });
    for (const Field& field : fields) fields_seen_.insert(field.name);
    return fields;
  }

  void pair(Array& array, const Field& first, const Field& second) {
    if (first.dtype != second.dtype) {
      return mismatch(array.id, first.name,
                      contrast("type", name_of(first.dtype), name_of(second.dtype)));
    }
    const std::string& obstacle = first.obstacle().empty() ? second.obstacle() : first.obstacle();
    if (!obstacle.empty()) return result_.uncompared.push_back({array.id, first.name, obstacle});
    array.columns.push_back({first.name, first.dtype, pairings_.size()});
    pairings_.push_back({{array.id, first.name, "", array.count}, {first.scale, second.scale}});
  }

  void compare_values(const Stretch& stretch) {
    Pairing& pairing = pairings_[stretch.column->tag];
    const DType dtype = stretch.column->dtype;
    const unsigned each = numbers_per_element(dtype);
    if (each == 0) {
      if (std::memcmp(stretch.data[0], stretch.data[1], bytes_of(dtype, stretch.count)) == 0)
        return;
      pairing.difference.mismatch = "its packed values differ";
      pairing.difference.differing = 1;
      return;
    }
    for (std::uint64_t at = 0; at < stretch.count; at += number_block / each)
      compare_block(pairing, stretch, at, std::min(number_block / each, stretch.count - at));
  }

  void compare_block(Pairing& pairing, const Stretch& stretch, std::size_t start,
                     std::size_t count) const {
    const DType dtype = stretch.column->dtype;
    const std::size_t each = numbers_per_element(dtype);
    const std::size_t size = bytes_of(dtype, 1);
    const auto same_bits = [&](std::size_t at, std::size_t elements) {
      return pairing.scales[0] == pairing.scales[1] &&
             std::memcmp(stretch.data[0] + (start + at) * size,
                         stretch.data[1] + (start + at) * size, elements * size) == 0;
    };
    alignas(64) std::array<double, number_block> first;
    alignas(64) std::array<double, number_block> second;
    widen(dtype, pairing.scales[0], stretch.data[0], start * each, {first.data(), count * each});
    pairing.squares += finite_squares({first.data(), count * each});
    if (same_bits(0, count)) return;
    widen(dtype, pairing.scales[1], stretch.data[1], start * each, {second.data(), count * each});
    Difference& difference = pairing.difference;
    for (std::size_t at = 0; at < count; ++at) {
      double gap = 0;
      for (std::size_t part = at * each; part < (at + 1) * each; ++part) {
        const double own = gap_between(first[part], second[part]);
        pairing.squared_difference += own * own;
        gap = std::max(gap, own);
      }
      if (gap <= options_.tolerance.value_or(0) && (options_.tolerance || same_bits(at, 1)))
        continue;
      if (difference.differing++ == 0) difference.first = stretch.first + start + at;
      difference.largest = std::max(difference.largest, gap);
    }
  }

  static double gap_between(double first, double second) {
    if (first == second || (std::isnan(first) && std::isnan(second))) return 0;
    return std::isnan(first - second) ? INFINITY : std::fabs(first - second);
  }

  static double finite_squares(std::span<const double> numbers) {
    return std::transform_reduce(numbers.begin(), numbers.end(), 0.0, std::plus(),
                                 [](double one) { return std::isfinite(one) ? one * one : 0; });
  }

  std::array<Source*, 2> sides_;
  const CompareOptions& options_;
  Comparison result_;
  std::vector<Array> arrays_;
  std::vector<Pairing> pairings_;
  std::set<std::string> fields_seen_;
};

}  // namespace

Comparison compare(const Target& first, const Target& second, const CompareOptions& options,
                   const Settings& settings) {
  check_memory(settings);
  if (options.tolerance && !(*options.tolerance >= 0))
    fail(ErrorCode::invalid_argument, "a tolerance must be 0 or more, not {}", *options.tolerance);
  const std::uint64_t each = settings.memory * 3 / 8;
  const std::unique_ptr<Source> one = open_source(first, View::portable, each, settings.io);
  const std::unique_ptr<Source> other = open_source(second, View::portable, each, settings.io);
  return Comparer(*one, *other, options).run(settings);
}

}  // namespace swapline::inspect
