#include <gtest/gtest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // Property tests repeat exactly, unless RC_PARAMS asks for another seed or for more cases.
  ::setenv("RC_PARAMS", "seed=1 max_success=60", 0);
  ::testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
