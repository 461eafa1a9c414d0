add_executable(swapline_cli
  cli/bench_io.cpp
  cli/bench_step.cpp
  cli/checkpoints.cpp
  cli/console.cpp
  cli/diff.cpp
  cli/doctor.cpp
  cli/export.cpp
  cli/inspect.cpp
  cli/interrupts.cpp
  cli/io_trial.cpp
  cli/listing.cpp
  cli/main.cpp
  cli/statistics.cpp
  cli/store_command.cpp
  cli/workload.cpp)
set_target_properties(swapline_cli PROPERTIES OUTPUT_NAME swapline)
target_compile_definitions(swapline_cli PRIVATE SWAPLINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(swapline_cli PRIVATE
  swapline_internal CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS swapline_cli)
