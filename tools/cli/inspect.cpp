#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "aio/fail.hpp"
#include "tools/cli/listing.hpp"
#include "tools/cli/statistics.hpp"

namespace swapline::cli {
namespace {

using inspect::Inspector;
using inspect::Statistics;

constexpr std::uint64_t most_values = 100'000;
constexpr std::uint64_t values_by_default = 4;

struct IndexRange {
  std::uint64_t first;
  std::uint64_t count;
};

std::int64_t index_in(std::string_view text, const std::string& whole_text) {
  std::int64_t index = 0;
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  text = text.substr(0, text.find_last_not_of(' ') + 1);
  const auto [end, error] = std::from_chars(text.begin(), text.end(), index);
  if (error == std::errc() && end == text.end()) return index;
  fail(ErrorCode::invalid_argument, "{} is not an index or a range, such as 7, -1 or 100:108",
       in_quotes(whole_text));
}

/// As in Python: a range is cut to fit, and a single index must.
IndexRange range_in(const std::string& text, const SwapInfo& info) {
  const auto count = static_cast<std::int64_t>(info.count);
  const auto from_start = [&](std::string_view part, std::int64_t if_empty) {
    const std::int64_t index = part.empty() ? if_empty : index_in(part, text);
    return index < 0 ? index + count : index;
  };
  const std::size_t colon = text.find(':');
  std::int64_t first = from_start(std::string_view(text).substr(0, colon), 0);
  std::int64_t end = first + (first < count && !text.empty() ? 1 : 0);
  if (colon != std::string::npos) {
    first = std::max<std::int64_t>(first, 0);
    end = std::min(from_start(std::string_view(text).substr(colon + 1), count), count);
  }
  if (first < 0 || first >= end) {
    fail_id(ErrorCode::invalid_argument, info.id, "{} is not within its {}", in_quotes(text),
            counted(info.count, "element"));
  }
  return {static_cast<std::uint64_t>(first), static_cast<std::uint64_t>(end - first)};
}

std::vector<IndexRange> ranges_in(const std::vector<std::string>& texts, const SwapInfo& info) {
  if (texts.empty()) return {{0, std::min(values_by_default, info.count)}};
  std::vector<IndexRange> ranges;
  std::uint64_t total = 0;
  for (const std::string& text : texts) total += ranges.emplace_back(range_in(text, info)).count;
  if (total > most_values) {
    fail(ErrorCode::invalid_argument, "that is {} values, and the limit is {}; use export for more",
         total, most_values);
  }
  return ranges;
}

/// Where the element at a flat index lies in the whole shape.
Shape coordinates_of(const SwapInfo& info, std::uint64_t index) {
  Shape coordinates(info.shape.size());
  index += info.first;
  for (std::size_t axis = coordinates.size(); axis-- > 0; index /= info.shape[axis])
    coordinates[axis] = index % info.shape[axis];
  return coordinates;
}

Json json_of_value(long double value, const SwapInfo& info) {
  const bool is_integer =
      info.kind == SwapKind::tensor && info.dtype >= DType::boolean && info.dtype <= DType::i64;
  if (!is_integer) return json_number(static_cast<double>(value));
  return value < 0 ? Json(static_cast<std::int64_t>(value))
                   : Json(static_cast<std::uint64_t>(value));
}

/// An object for each chosen element, with its value in each field that can be read.
Json chosen_values(const Inspector& inspector, const SwapInfo& info,
                   std::span<const IndexRange> ranges, std::span<const Statistics> fields) {
  Json rows = Json::array();
  for (const auto [first, count] : ranges) {
    const std::size_t base = rows.size();
    for (std::uint64_t index = first; index < first + count; ++index) {
      rows.push_back({{"index", index},
                      {"coordinates", coordinates_of(info, index)},
                      {"fields", Json::object()}});
    }
    for (const Statistics& field : fields) {
      // Some members of a flat partition may lack a field that others have.
      if (!field.unread.empty() || field.count < info.count || count == 0) continue;
      const std::vector<long double> values = inspector.values(info.id, field.field, first, count);
      for (std::size_t at = 0; at < count; ++at) {
        rows[base + at]["fields"][field.field] =
            values.size() == count ? json_of_value(values[at], info)
                                   : Json::array({json_of_value(values[2 * at], info),
                                                  json_of_value(values[2 * at + 1], info)});
      }
    }
  }
  return rows;
}

/// With the fewest digits that tell it from its neighbours in fp32, if it is an fp32 value.
std::string text_of(const Json& value) {
  if (value.is_string()) return value;
  if (value.is_array()) return fmt::format("({}, {})", text_of(value[0]), text_of(value[1]));
  if (!value.is_number_float()) return value.dump();
  const auto number = value.get<double>();
  const auto narrow = static_cast<float>(number);
  return narrow == number ? fmt::format("{}", narrow) : fmt::format("{}", number);
}

void print_values(const Json& rows) {
  if (rows.empty() || rows.front().at("fields").empty()) return;
  std::vector<std::string> heading = {"index", "at"};
  for (const auto& field : rows.front().at("fields").items())
    heading.push_back(printable(field.key()));
  std::string alignment(heading.size(), 'r');
  alignment[1] = 'l';
  Table table(alignment);
  table.add(heading, Style::heading);
  for (const Json& row : rows) {
    std::vector<std::string> cells = {
        row.at("index").dump(),
        fmt::format("[{}]", fmt::join(row.at("coordinates").get<Shape>(), ", "))};
    for (const Json& value : row.at("fields")) cells.push_back(text_of(value));
    table.add(cells);
  }
  print("\n");
  table.print();
}

void show_id(const Inspector& inspector, const InspectOptions& options, Work& work) {
  const SwapInfo info = inspector.info(*options.id);
  const std::vector<IndexRange> ranges = ranges_in(options.positions, info);
  const std::vector<Statistics> fields = inspector.statistics(info.id, options.bins);
  Json values = chosen_values(inspector, info, ranges, fields);
  work.pause();
  if (options.json) {
    std::string text;
    append_json(text, info);
    Json json = Json::parse(text);
    for (const Statistics& field : fields) json["statistics"].push_back(json_of(field));
    json["values"] = std::move(values);
    return print_json(json);
  }
  print_summary(inspector.summary());
  print("\n");
  Table table = id_table();
  add_rows(table, info);
  table.print();
  print("\n");
  print_statistics(fields, false);
  print_caveats(fields);
  for (const Statistics& field : fields) print_histogram(field);
  print_values(values);
}

/// Prints the summary's object with one more key, whose items are printed as they come.
class JsonList {
 public:
  JsonList(Json summary, const std::string& key) {
    summary[key] = Json::array();
    text_ = summary.dump(-1, ' ', false, Json::error_handler_t::replace);
    text_.resize(text_.size() - std::string_view("]}").size());
  }

  /// Append one item to this.
  std::string& next() {
    print(text_);
    return text_.assign(std::exchange(is_first_, false) ? 0 : 1, ',');
  }
  void finish() { print(text_ + "]}\n"); }

 private:
  std::string text_;
  bool is_first_ = true;
};

void show_ids(const Inspector& inspector, const InspectOptions& options) {
  const inspect::IdFilter wanted = filter_of(options.filters);
  const auto for_each_wanted = [&](const std::function<void(const SwapInfo&)>& visit) {
    inspector.for_each([&](const SwapInfo& info) {
      if (!wanted || wanted(info)) return visit(info);
      if (std::ranges::none_of(info.members, wanted)) return;
      SwapInfo partition = info;
      std::erase_if(partition.members, std::not_fn(wanted));
      visit(partition);
    });
  };
  if (options.json) {
    JsonList list(json_of(inspector.summary()), "ids");
    for_each_wanted([&](const SwapInfo& info) { append_json(list.next(), info); });
    return list.finish();
  }
  print_summary(inspector.summary());
  Table table = id_table();
  bool has_rows = false;
  for_each_wanted([&](const SwapInfo& info) {
    add_rows(table, info);
    has_rows = true;
  });
  print("\n");
  if (has_rows) return table.print();
  print(wanted ? "No ID passes the filter.\n" : "Nothing has been saved to disk yet.\n");
}

Exit show_statistics(const Inspector& inspector, const InspectOptions& options, Work& work) {
  std::vector<Statistics> all = inspector.statistics_of_all(filter_of(options.filters));
  work.pause();
  if (all.empty()) {
    fail(
        ErrorCode::unknown_id, "there is nothing to look at: {}",
        options.filters.empty() ? "nothing has been saved to disk yet" : "no ID passes the filter");
  }
  const auto is_finite = [](const Statistics& one) { return !one.first_non_finite; };
  const auto read = std::ranges::count_if(all, [](const auto& one) { return one.unread.empty(); });
  const auto found = std::ranges::count_if(all, std::not_fn(is_finite));
  if (options.json) {
    Json summary = json_of(inspector.summary());
    summary.update({{"fields_read", read}, {"fields_non_finite", found}});
    JsonList list(std::move(summary), "statistics");
    for (const Statistics& one : all) {
      if (options.non_finite && is_finite(one) && one.unread.empty() && one.outdated.empty())
        continue;
      list.next() += json_of(one).dump(-1, ' ', false, Json::error_handler_t::replace);
    }
    list.finish();
  } else {
    print_summary(inspector.summary());
    print_caveats(all);
    print("\n");
    if (options.non_finite) std::erase_if(all, is_finite);
    if (!all.empty()) print_statistics(all, true);
    const std::string verdict =
        found == 0
            ? fmt::format("All values are finite in {}.", counted(read, "field"))
            : fmt::format("Values are not finite in {} of {}.", found, counted(read, "field"));
    print(styled(verdict, found == 0 ? Style::good : Style::bad) + "\n");
  }
  return options.non_finite && found > 0 ? Exit::found : Exit::fine;
}

}  // namespace

Exit inspect_store(const InspectOptions& options) {
  Work work(options, "reading");
  const bool reads_values = options.id || options.statistics || options.non_finite;
  if (!reads_values) work.settings.memory = std::min(options.memory, 16_MiB);  // Less to pin.
  // Never destroyed: freeing a large store's IDs one by one takes a fifth of a listing's time.
  static const Inspector& inspector = *new Inspector(target_of(options.store), work.settings);
  if (reads_values && !options.id) return show_statistics(inspector, options, work);
  options.id ? show_id(inspector, options, work) : show_ids(inspector, options);
  return Exit::fine;
}

}  // namespace swapline::cli
