cmake_minimum_required(VERSION 3.26)
project(downsample LANGUAGES C)
find_package(Python REQUIRED COMPONENTS Interpreter Development.SABIModule)
find_package(pyconv 0.1 CONFIG REQUIRED)

python_add_library(downsample MODULE USE_SABI 3.11 WITH_SOABI downsample.c)
target_link_libraries(downsample PRIVATE pyconv::headers)
install(TARGETS downsample DESTINATION .)
