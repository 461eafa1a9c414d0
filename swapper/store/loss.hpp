#pragma once

#include <filesystem>
#include <vector>

#include "swapline/error.hpp"
#include "swapper/store/manifest.hpp"

namespace swapline::store {

/// A data file has lost an extent of a section, whose owner can say what it was.
struct SectionLoss : Error {
  SectionLoss(const Error& error, std::shared_ptr<const Manifest> newest, ExtentRef lost)
      : Error(error), manifest(std::move(newest)), extent(std::move(lost)) {}

  std::shared_ptr<const Manifest> manifest;
  ExtentRef extent;
};

/// If opening `paths` has failed with `error` because a data file is missing or cut short, throws
/// it naming the first tensor that the newest checkpoint has lost, or else as a `SectionLoss`.
void throw_if_data_is_lost(const Error& error, const std::vector<std::filesystem::path>& paths);

}  // namespace swapline::store
