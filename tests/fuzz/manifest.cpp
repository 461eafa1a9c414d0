// The input is a manifest file. It is tried as it is, and then with its length and checksum put
// right, so that mutations reach the body and the optimizer's section.

#include "swapper/store/manifest.hpp"

#include <cstring>
#include <optional>

#include "swapper/optimizer/section.hpp"
#include "swapper/store/checksum.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace swapline::fuzz {
namespace {

std::string resealed(std::string bytes) {
  constexpr std::size_t length_offset = 12;
  constexpr std::size_t word = sizeof(std::uint64_t);
  bytes.resize(std::max(bytes.size(), length_offset + 2 * word));
  const std::size_t covered = bytes.size() - word;
  const std::uint64_t length = covered - length_offset - word;
  std::memcpy(&bytes[length_offset], &length, word);
  const std::uint64_t checksum = store::checksum_of(bytes.data(), covered);
  std::memcpy(&bytes[covered], &checksum, word);
  return bytes;
}

store::Manifest decode(std::string_view bytes) {
  return store::decode_manifest(bytes, "input", store::unowned_extent);
}

/// Whatever is accepted must be safe to list and to look into.
void walk(const optimizer::Layout& layout) {
  for (const optimizer::Parameter& parameter : layout.parameters) {
    for (const std::string& id : {parameter.id, parameter.partition}) {
      if (id.empty()) continue;
      const std::uint64_t count = layout.info(id).count;
      std::uint64_t covered = 0;
      for (const optimizer::Touch& touch : layout.locate(layout.find(id), 0, count)) {
        require(touch.offset() + touch.count <= touch.segment.tile->count,
                "a segment lies within its tile");
        covered += touch.count;
      }
      require(covered == count, "the tiles cover each parameter");
    }
  }
}

void try_file(std::string_view bytes) {
  store::Manifest manifest;
  std::optional<optimizer::SavedState> saved;
  try {
    manifest = decode(bytes);
    saved = optimizer::read_section(manifest);
  } catch (const Error& error) {
    return require_clean_refusal(error);
  }
  walk(saved->layout);
  const std::string encoded = store::encode_manifest(manifest);
  require(store::encode_manifest(decode(encoded)) == encoded, "a manifest survives a round trip");
}

}  // namespace

void try_input(std::string_view input) {
  try_file(input);
  try_file(resealed(std::string(input)));
}

}  // namespace swapline::fuzz

// The only part of the allocator that parsing touches. These extents have no owner.
swapline::store::Extent::~Extent() {}
