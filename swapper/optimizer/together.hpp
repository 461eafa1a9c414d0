#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "aio/fail.hpp"

namespace swapline::optimizer {

/// Collective. If `action` fails on any rank, it throws on all of them, rather than leave some
/// waiting. `exchange` returns every rank's message, given this one's.
template <class Exchange, class Action>
void together(const Exchange& exchange, const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    exchange(static_cast<char>(error.code()) + std::string(error.what()));
    throw;
  }
  const std::vector<std::string> reports = exchange(std::string());
  const auto failed = std::ranges::find_if_not(reports, &std::string::empty);
  if (failed == reports.end()) return;
  fail(static_cast<ErrorCode>(failed->front()), "on rank {}: {}", failed - reports.begin(),
       failed->substr(1));
}

}  // namespace swapline::optimizer
