#include <filesystem>

#include "swapper/safetensors/header.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace swapline::fuzz {

void try_input(std::string_view input) {
  safetensors::Index index;
  try {
    index = safetensors::parse_index(input);
  } catch (const Error& error) {
    return require_clean_refusal(error);
  }
  for (const auto& [name, shard] : index.shard_of) {
    const auto path = (std::filesystem::path("/a/folder") / shard.c_str()).lexically_normal();
    require(path.native().starts_with("/a/folder/"), "a shard lies within the folder");
  }
  require(safetensors::parse_index(safetensors::encode_index(index.shard_of, 0)).shard_of ==
              index.shard_of,
          "an index survives a round trip");
}

}  // namespace swapline::fuzz
