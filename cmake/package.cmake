# What other projects see: the exported symbols, the headers and the CMake package. CMake looks in
# <prefix>/pyconv/cmake, and scikit-build-core makes site-packages a prefix.
set(exports "${CMAKE_CURRENT_LIST_DIR}/exports.map")
target_link_options(pyconv PRIVATE "LINKER:--version-script=${exports}")
set_target_properties(pyconv PROPERTIES LINK_DEPENDS "${exports}")

add_library(headers INTERFACE)
install(TARGETS pyconv headers EXPORT package
  LIBRARY DESTINATION pyconv INCLUDES DESTINATION pyconv/include)
install(DIRECTORY include DESTINATION pyconv)
install(EXPORT package NAMESPACE pyconv:: FILE pyconv-config.cmake DESTINATION pyconv/cmake)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(pyconv-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/pyconv-config-version.cmake" DESTINATION pyconv/cmake)
