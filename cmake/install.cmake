include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/swapline)

install(TARGETS swapline swapline_zero3 EXPORT swapline-targets FILE_SET HEADERS)
if(TARGET swapline_mpi)
  install(TARGETS swapline_mpi EXPORT swapline-mpi-targets)
  install(EXPORT swapline-mpi-targets NAMESPACE swapline:: DESTINATION ${package_dir})
endif()
install(FILES LICENSE TYPE DOC)
install(EXPORT swapline-targets NAMESPACE swapline:: DESTINATION ${package_dir})

configure_package_config_file(cmake/swapline-config.cmake.in swapline-config.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(swapline-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/dependencies.cmake
              ${PROJECT_BINARY_DIR}/swapline-config.cmake
              ${PROJECT_BINARY_DIR}/swapline-config-version.cmake
        DESTINATION ${package_dir})
