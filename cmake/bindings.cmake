# The Cython extension modules, built for Python's stable ABI.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule NumPy)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE declarations CONFIGURE_DEPENDS pyconv/*.pxd)
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}" pyconv/*.pyx)
foreach(source ${modules})
  cmake_path(GET source STEM module)
  cmake_path(GET source PARENT_PATH package)
  cmake_path(ABSOLUTE_PATH source)
  # Functions that Python can inspect take more code, and only these modules have public ones.
  set(binding False)
  if(module MATCHES "^(about|arrays|device|threads)$")
    set(binding True)
  endif()
  add_custom_command(
    OUTPUT ${module}.c
    COMMAND Python::Interpreter -m cython -X binding=${binding},auto_pickle=False
      -I "${PROJECT_SOURCE_DIR}" "${source}" -o ${module}.c
    DEPENDS "${source}" ${declarations} VERBATIM)
  python_add_library(${module} MODULE USE_SABI 3.11 WITH_SOABI ${module}.c)
  target_include_directories(${module} SYSTEM PRIVATE "${tvm_ffi}/include" ${Python_NumPy_INCLUDE_DIRS})
  target_compile_definitions(${module} PRIVATE NPY_NO_DEPRECATED_API=NPY_2_0_API_VERSION)
  if(module MATCHES "^(arrays|calls|dispatcher|frameworks)$")  # which every call goes through
    target_compile_options(${module} PRIVATE -O2 -fno-plt)
  else()
    target_compile_options(${module} PRIVATE -Os -fno-plt)
  endif()
  target_link_options(${module} PRIVATE LINKER:-z,noseparate-code)
  target_link_libraries(${module} PRIVATE pyconv)
  set_target_properties(${module} PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/..")
  install(TARGETS ${module} LIBRARY DESTINATION ${package})
endforeach()

# The kernels for PyTorch's dispatcher, which find PyTorch at run time.
file(GLOB torch_sources CONFIGURE_DEPENDS src/bindings/torch/*.cpp)
target_sources(dispatcher PRIVATE ${torch_sources})
target_link_libraries(dispatcher PRIVATE ${CMAKE_DL_LIBS})

target_sources(xla PRIVATE src/bindings/xla/handler.cpp)
