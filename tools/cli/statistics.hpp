#pragma once

#include "tools/cli/store_command.hpp"

namespace swapline::cli {

Json json_of(const inspect::Statistics& statistics);

/// A row for each, with the ID in front if `with_ids`.
void print_statistics(std::span<const inspect::Statistics> all, bool with_ids);
/// Which of them were not read, or may be out of date, with a line for each reason.
void print_caveats(std::span<const inspect::Statistics> all);
void print_histogram(const inspect::Statistics& statistics);

}  // namespace swapline::cli
