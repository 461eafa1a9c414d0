#pragma once

#include "swapper/store/manifest.hpp"
#include "tests/support/support.hpp"

namespace swapline::testing {

inline store::Manifest manifest_in(const fs::path& file) {
  const Bytes bytes = read_file(file);
  return store::decode_manifest(std::string(bytes.begin(), bytes.end()), file,
                                store::unowned_extent);
}

inline std::vector<store::ExtentRef> extents_in(const fs::path& manifest) {
  return manifest_in(manifest).all_extents();
}

}  // namespace swapline::testing
