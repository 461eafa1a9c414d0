# These need clang and its runtime: see `make fuzz`. Only the parsers and what they use are built.
set(sources
  aio/async/completion.cpp
  aio/async/workers.cpp
  aio/error.cpp
  aio/file.cpp
  aio/fork.cpp
  aio/free_ranges.cpp
  aio/memory_limit.cpp
  aio/pool.cpp
  aio/trace.cpp
  aio/units.cpp
  swapper/optimizer/layout.cpp
  swapper/optimizer/section.cpp
  swapper/rules/codec.cpp
  swapper/rules/compact.cpp
  swapper/rules/rules.cpp
  swapper/rules/vector_target.cpp
  swapper/safetensors/header.cpp
  swapper/store/checksum.cpp
  swapper/store/encoding.cpp
  swapper/store/manifest.cpp
  swapper/tensor.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(fuzzed_parsers STATIC ${sources})
set_target_properties(fuzzed_parsers PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # Linted elsewhere.
target_include_directories(fuzzed_parsers PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(fuzzed_parsers PUBLIC ${sanitizers} -D_GLIBCXX_ASSERTIONS -w)
target_link_options(fuzzed_parsers PUBLIC ${sanitizers})
target_link_libraries(fuzzed_parsers PUBLIC
  fmt::fmt nlohmann_json::nlohmann_json PkgConfig::swapline_xxhash)

foreach(name manifest safetensors_header safetensors_index)
  add_executable(fuzz_${name} ${name}.cpp entry.cpp)
  target_link_libraries(fuzz_${name} PRIVATE fuzzed_parsers)
endforeach()
