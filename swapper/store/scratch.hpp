#pragma once

#include <filesystem>

#include "aio/file.hpp"

namespace swapline::store {

/// A private subdirectory of `parent`, removed on destruction. Making one first reclaims those
/// that dead processes of this host left there.
class ScratchDirectory {
 public:
  explicit ScratchDirectory(const std::filesystem::path& parent);
  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;
  ~ScratchDirectory();

  std::filesystem::path path() const { return marker_.path().parent_path(); }

 private:
  aio::File marker_;  // Locked for as long as its process lives.
};

}  // namespace swapline::store
