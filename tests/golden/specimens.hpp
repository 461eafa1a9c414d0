#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace swapline::golden {

enum class Visit {
  create,
  read,
  save_again,  // Reads, and then takes a checkpoint in today's format.
};

/// One kind of small store. Its registrations must never change once a copy is committed.
struct Specimen {
  std::string name;
  /// Returns a line for each value that the store at this path holds.
  std::function<std::string(const std::filesystem::path&, Visit)> visit;
  bool is_one_logged_tile = false;
};

std::vector<Specimen> specimens();

}  // namespace swapline::golden
