find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
  binding/arrays.cpp
  binding/io.cpp
  binding/module.cpp
  binding/optimizer.cpp
  binding/safetensors.cpp
  binding/store.cpp)
target_compile_options(nanobind-static PRIVATE -w)
target_link_libraries(_core PRIVATE swapline_internal)
# The C++ and CUDA runtimes are static and hidden, since Python or torch may have loaded older ones.
target_link_options(_core PRIVATE -static-libstdc++ LINKER:--exclude-libs,ALL)

# The build folder gets an importable package: the module, its stub, and links to the sources.
set(package ${CMAKE_CURRENT_BINARY_DIR}/swapline)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/swapline swapline/*)
foreach(name IN LISTS sources)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/swapline/${name} ${package}/${name} SYMBOLIC)
endforeach()
nanobind_add_stub(_core_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package}
                  DEPENDS _core)

if(SKBUILD)
  # The wheel carries every library that a bare system may lack.
  set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  install(TARGETS _core RUNTIME_DEPENDENCY_SET carried LIBRARY DESTINATION swapline)
  install(RUNTIME_DEPENDENCY_SET carried DESTINATION swapline/lib
          PRE_INCLUDE_REGEXES "^lib(uring|aio|fmt|xxhash)" PRE_EXCLUDE_REGEXES ".*")
  install(FILES ${package}/_core.pyi DESTINATION swapline)
endif()
