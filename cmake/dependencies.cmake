# What the static library links against. The installed package reads this file too.
find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(swapline_uring REQUIRED QUIET IMPORTED_TARGET liburing>=2.2)
pkg_check_modules(swapline_xxhash REQUIRED QUIET IMPORTED_TARGET libxxhash>=0.8)
if(SWAPLINE_WITH_CUDA)
  find_package(CUDAToolkit REQUIRED QUIET)
endif()
