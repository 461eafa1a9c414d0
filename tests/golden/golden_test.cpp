// Stores that earlier versions wrote open to the same values, for ever. Never regenerate one.

#include "swapper/store/encoding.hpp"
#include "tests/golden/specimens.hpp"
#include "tests/support/manifests.hpp"

namespace swapline::testing {
namespace {

using golden::Specimen;
using golden::Visit;

std::string text_of(const fs::path& file) {
  const Bytes bytes = read_file(file);
  return {bytes.begin(), bytes.end()};
}

std::size_t optimizer_extents(const fs::path& path) {
  return manifest_in(newest_manifest(path)).sections.at("optimizer").extents.size();
}

class Golden : public ::testing::TestWithParam<unsigned> {
 protected:
  const fs::path folder = fs::path(SWAPLINE_GOLDEN) / ("v" + std::to_string(GetParam()));
};
INSTANTIATE_TEST_SUITE_P(Versions, Golden, ::testing::Range(1U, store::format_version + 1),
                         ::testing::PrintToStringParamName());

TEST_P(Golden, StoresOpenToTheSameValuesAndKeepThemWhenSavedAgain) {
  ASSERT_TRUE(fs::exists(folder)) << "a new version needs: build/bin/swapline_golden " << folder;
  const TempDir copy;
  fs::copy(folder, copy.path(), fs::copy_options::recursive);
  std::size_t visited = 0;
  for (const Specimen& specimen : golden::specimens()) {
    const fs::path path = copy / specimen.name;
    if (!fs::exists(path)) continue;  // A later version added it.
    SCOPED_TRACE(specimen.name);
    if (specimen.is_one_logged_tile) {
      EXPECT_GE(optimizer_extents(path), 3) << "a snapshot and two log entries";
    }
    const std::string expected = text_of(copy / (specimen.name + ".txt"));
    EXPECT_EQ(specimen.visit(path, Visit::save_again), expected);
    EXPECT_EQ(specimen.visit(path, Visit::read), expected);
    ++visited;
  }
  EXPECT_EQ(2 * visited, names_in(folder).size());
}

TEST_P(Golden, AnOptimizersStateSurvivesACommitThatDoesNotUnderstandIt) {
  const TempDir copy;
  fs::copy(folder / "adamw", copy.path(), fs::copy_options::recursive);
  Store({.paths = {copy.path()}, .memory = minimum_memory}).commit({.extra = "data position 4096"});
  EXPECT_EQ(golden::specimens().front().visit(copy.path(), Visit::read),
            text_of(folder / "adamw.txt"));
}

}  // namespace
}  // namespace swapline::testing
