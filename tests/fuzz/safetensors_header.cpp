// The input is tried as a file, and then as the size of a file's data in decimal followed by its
// JSON, so that mutations need not keep two lengths right.

#include <charconv>

#include "swapper/safetensors/header.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace swapline::fuzz {
namespace {

void try_file(std::string_view start, std::uint64_t file_size) {
  safetensors::Header header;
  try {
    header = safetensors::parse_header(start, file_size);
  } catch (const Error& error) {
    return require_clean_refusal(error);
  }
  std::uint64_t covered = 0;
  for (const safetensors::Entry& entry : header.entries) {
    require(entry.begin == covered, "tensors follow each other");
    covered += bytes_of(entry.dtype, count_of(entry.shape));
    require(entry.end == covered, "a tensor has the bytes that its shape takes");
  }
  require(header.size <= file_size && file_size - header.size == covered,
          "the tensors cover the data");

  const std::string encoded = safetensors::encode_header(header.entries, header.metadata);
  const safetensors::Header again = safetensors::parse_header(encoded, encoded.size() + covered);
  require(safetensors::encode_header(again.entries, again.metadata) == encoded,
          "a header survives a round trip");
}

}  // namespace

void try_input(std::string_view input) {
  try_file(input, input.size());
  std::uint64_t data_size = 0;
  input.remove_prefix(std::from_chars(input.begin(), input.end(), data_size).ptr - input.begin());
  const std::uint64_t length = input.size();
  const std::string start =
      std::string(reinterpret_cast<const char*>(&length), sizeof length).append(input);
  try_file(start, start.size() + data_size);
}

}  // namespace swapline::fuzz
