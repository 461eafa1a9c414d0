#include "text.hpp"

#include <fmt/core.h>

#include <stdexcept>

#include "swapline/error.hpp"

namespace train_lm {

Text::Text(const std::filesystem::path& path)
    : path_(path), size_(std::filesystem::file_size(path)), file_(path, std::ios::binary) {
  if (size_ >= sizeof(Example)) return;
  throw std::runtime_error(fmt::format("{} has {} bytes; training needs at least {}",
                                       swapline::in_quotes(path.native()), size_, sizeof(Example)));
}

std::vector<Example> Text::sample(std::size_t count, std::mt19937_64& random) {
  std::vector<Example> examples(count);
  for (Example& example : examples) {
    file_.seekg(static_cast<std::streamoff>(random() % (size_ - sizeof example + 1)));
    file_.read(reinterpret_cast<char*>(&example), sizeof example);
  }
  if (!file_) throw std::runtime_error("cannot read " + swapline::in_quotes(path_.native()));
  return examples;
}

}  // namespace train_lm
