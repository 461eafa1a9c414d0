#include "tools/cli/store_command.hpp"

#include <fmt/chrono.h>
#include <fnmatch.h>
#include <sys/resource.h>

#include <algorithm>
#include <charconv>

#include "aio/fail.hpp"
#include "tools/cli/interrupts.hpp"

namespace swapline::cli {
namespace {

std::optional<std::uint64_t> number_in(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

CheckpointId checkpoint_of_step(const inspect::Target& store, std::uint64_t step) {
  std::vector<std::uint64_t> numbers;
  for (const inspect::CheckpointStatus& one : inspect::list_checkpoints(store).checkpoints) {
    if (one.info.step == step && one.info.damage.empty()) numbers.push_back(one.info.number);
  }
  if (numbers.size() == 1) return numbers.front();
  if (numbers.empty()) fail(ErrorCode::unknown_id, "there is no checkpoint of step {}", step);
  fail(ErrorCode::invalid_argument, "step {} has several checkpoints; give one's number: {}", step,
       fmt::join(numbers, ", "));
}

/// Names such as "1000" are common, so digits are a number only if that cannot mislead.
CheckpointId checkpoint_in(const inspect::Target& store, const std::string& text) {
  const std::size_t colon = text.find(':');
  const std::string kind = colon == std::string::npos ? "" : text.substr(0, colon);
  if (kind == "name") return text.substr(colon + 1);
  if (kind == "step") return checkpoint_of_step(store, parse_count(text.substr(colon + 1)));
  const std::optional<std::uint64_t> number =
      number_in(kind == "number" ? text.substr(colon + 1) : text);
  if (!number) return text;
  if (kind == "number") return *number;
  bool is_name = false;
  bool is_other_number = false;
  for (const inspect::CheckpointStatus& one : inspect::list_checkpoints(store).checkpoints) {
    is_name |= one.info.name == text;
    is_other_number |= one.info.number == *number && one.info.name != text;
  }
  if (is_name && is_other_number) {
    fail(ErrorCode::invalid_argument,
         "{0} is one checkpoint's name and another's number; write name:{0} or number:{0}", text);
  }
  return is_name ? CheckpointId(text) : CheckpointId(*number);
}

/// Each manifest of each rank is held open.
void allow_many_files() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

inspect::Target target_of(const StoreArguments& store) {
  allow_many_files();
  inspect::Target target{store.other_drives};
  target.paths.insert(target.paths.begin(), store.path);
  if (store.checkpoint) target.checkpoint = checkpoint_in(target, *store.checkpoint);
  if (!store.raw_type.empty()) target.raw_type = dtype_named(store.raw_type);
  return target;
}

inspect::IdFilter filter_of(const std::vector<std::string>& filters) {
  if (filters.empty()) return {};
  const auto passes = [filters](const std::string& id) {
    return std::ranges::any_of(filters, [&](const std::string& filter) {
      return id.contains(filter) || (filter.find_first_of("*?") != std::string::npos &&
                                     ::fnmatch(filter.c_str(), id.c_str(), 0) == 0);
    });
  };
  return [passes](const SwapInfo& info) {
    return passes(info.id) || std::ranges::any_of(info.aliases, passes);
  };
}

Work::Work(const StoreCommand& options, std::string label) : settings{.memory = options.memory} {
  settings.progress = [this, label = std::move(label)](std::uint64_t done, std::uint64_t total) {
    throw_if_interrupted();
    if (total == 0) return;
    if (!bar_) bar_.emplace(1);
    bar_->show(fmt::format("{}: {} of {}", label, format_size(done), format_size(total)),
               static_cast<double>(done) / static_cast<double>(total));
  };
}

std::string describe(const CheckpointInfo& info) {
  // An unreadable manifest has a number, and nothing else.
  const std::string step = info.unix_seconds == 0 ? "" : fmt::format(", of step {}", info.step);
  return fmt::format("checkpoint {}{}{}", info.number,
                     info.name.empty() ? "" : " (" + printable(info.name) + ")", step);
}

std::string time_of(const CheckpointInfo& info) {
  return fmt::format("{:%F %T} UTC", fmt::gmtime(info.unix_seconds));
}

}  // namespace swapline::cli
