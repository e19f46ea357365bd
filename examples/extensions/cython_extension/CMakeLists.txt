cmake_minimum_required(VERSION 3.26)
project(edges LANGUAGES C)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pyconv 0.1 CONFIG REQUIRED)

add_custom_command(
  OUTPUT edges.c
  COMMAND Python::Interpreter -m cython "${PROJECT_SOURCE_DIR}/edges.pyx" -o edges.c
  DEPENDS edges.pyx VERBATIM)
python_add_library(edges MODULE WITH_SOABI edges.c)
target_link_libraries(edges PRIVATE pyconv::headers)
install(TARGETS edges DESTINATION .)
