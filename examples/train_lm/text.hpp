#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <vector>

namespace train_lm {

inline constexpr std::size_t context_bytes = 8;
inline constexpr std::size_t vocabulary = 256;

struct Example {
  std::array<std::uint8_t, context_bytes> context;
  std::uint8_t next;
};

/// Draws examples from any file, of any size, as raw bytes.
class Text {
 public:
  explicit Text(const std::filesystem::path& path);

  std::vector<Example> sample(std::size_t count, std::mt19937_64& random);
  std::uint64_t size() const { return size_; }

 private:
  std::filesystem::path path_;
  std::uint64_t size_;
  std::ifstream file_;
};

}  // namespace train_lm
