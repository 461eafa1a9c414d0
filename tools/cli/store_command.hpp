#pragma once

#include "swapline/inspect.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/console.hpp"

// What the commands on stores share.
namespace swapline::cli {

inspect::Target target_of(const StoreArguments& store);

/// An ID passes if it, or one that it is tied to, contains any of `filters` or matches it.
inspect::IdFilter filter_of(const std::vector<std::string>& filters);

/// The settings for one piece of work, with a progress bar that goes when this does.
class Work {
 public:
  Work(const StoreCommand& options, std::string label);
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work() = default;

  /// Erases the bar, so that output can follow.
  void pause() { bar_.reset(); }

  inspect::Settings settings;

 private:
  std::optional<ProgressBar> bar_;
};

/// "checkpoint 7 (warm), of step 100".
std::string describe(const CheckpointInfo& info);
std::string time_of(const CheckpointInfo& info);

}  // namespace swapline::cli
