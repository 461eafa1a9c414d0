#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "swapper/store/drives.hpp"

namespace swapline::store {

struct DriveSet {
  StoreId store_id{};
  std::vector<std::filesystem::path> directories;  // In the store's order.
};

/// Works out from the data files' headers which store `directories` make up, and creates one if
/// they hold none and `access` allows. Anything in between is an error, never a fresh start. A
/// reader may name the first drive alone, if the others are where they last were.
DriveSet identify_drives(aio::Engine& engine, std::vector<std::filesystem::path> directories,
                         Access access);

/// Reads a manifest without asking which store it belongs to.
Manifest read_manifest_file(aio::Engine& engine, const aio::File& file, const AdoptExtent& adopt);
/// True of a whole manifest of any version.
bool ends_in_its_checksum(aio::Engine& engine, const aio::File& manifest);
std::optional<Manifest> newest_readable_manifest(aio::Engine& engine,
                                                 const std::filesystem::path& home,
                                                 bool only_checkpoints);

}  // namespace swapline::store
