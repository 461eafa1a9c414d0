#pragma once

#include <cstdint>
#include <memory>

namespace swapline::store {

class Space;

/// Bytes in a data file, and their checksum.
struct Location {
  std::uint32_t drive = 0;
  std::uint32_t size = 0;
  std::uint64_t offset = 0;
  std::uint64_t checksum = 0;

  std::uint64_t end() const { return offset + size; }
  bool operator==(const Location&) const = default;
};

/// Written data, which never changes. Its bytes stay allocated for as long as anything refers to
/// it: the current state, a retained manifest, or a read in flight.
class Extent : public Location {
 public:
  /// A reader, which allocates nothing, passes no `owner`.
  Extent(const Location& location, Space* owner) : Location(location), owner_(owner) {}
  Extent(const Extent&) = delete;
  Extent& operator=(const Extent&) = delete;
  ~Extent();

 private:
  Space* owner_;
};

using ExtentRef = std::shared_ptr<const Extent>;

inline ExtentRef unowned_extent(const Location& location) {
  return std::make_shared<Extent>(location, nullptr);
}

}  // namespace swapline::store
