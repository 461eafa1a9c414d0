# custom_rule is a project of its own, built against an installed copy; the tests do that.
pkg_check_modules(openblas REQUIRED QUIET IMPORTED_TARGET openblas)

add_executable(train_lm train_lm/main.cpp train_lm/model.cpp train_lm/text.cpp)
target_link_libraries(train_lm PRIVATE
  swapline::zero3 PkgConfig::openblas CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)
