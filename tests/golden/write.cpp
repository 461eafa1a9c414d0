// Writes the golden stores of today's format into a new folder, each with the values that it holds.

#include <fmt/core.h>

#include <fstream>

#include "tests/golden/specimens.hpp"
#include "tests/support/support.hpp"

int main(int argc, char** argv) try {
  namespace fs = std::filesystem;
  using namespace swapline;
  if (argc != 2 || !fs::create_directory(argv[1])) {
    fmt::print(stderr, "usage: swapline_golden NEW_FOLDER\n");
    return 2;
  }
  const fs::path folder = argv[1];
  // Manifests remember where they were written, and that should not be anybody's checkout.
  const swapline::testing::TempDir neutral("/tmp");
  for (const golden::Specimen& specimen : golden::specimens()) {
    std::ofstream(folder / (specimen.name + ".txt"))
        << specimen.visit(neutral / specimen.name, golden::Visit::create);
  }
  fs::copy(neutral.path(), folder, fs::copy_options::recursive);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
