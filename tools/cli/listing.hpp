#pragma once

#include "tools/cli/store_command.hpp"

// A store's summary and its IDs, as text and as JSON.
namespace swapline::cli {

void print_summary(const std::optional<StoreSummary>& summary);
Json json_of(const std::optional<StoreSummary>& summary);

/// A table of IDs, with its heading.
Table id_table();
/// A flat partition's members follow it.
void add_rows(Table& table, const SwapInfo& info);
/// As text, since building a hundred thousand JSON objects would take longer than all the rest.
void append_json(std::string& out, const SwapInfo& info);

}  // namespace swapline::cli
