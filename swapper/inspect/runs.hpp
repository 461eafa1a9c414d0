#pragma once

#include "swapline/inspect.hpp"
#include "swapper/store/runs.hpp"

namespace swapline::inspect {

using store::Run;

/// Calls `job` with staging for each run, on all drives at once, and reports progress meanwhile.
void for_each_run(aio::Engine& engine, std::vector<Run>& runs, const Settings& settings,
                  const std::function<aio::Task(const Run&, std::byte*)>& job);

}  // namespace swapline::inspect
