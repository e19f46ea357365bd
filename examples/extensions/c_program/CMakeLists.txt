cmake_minimum_required(VERSION 3.26)
project(smooth LANGUAGES C)
find_package(pyconv 0.1 CONFIG REQUIRED)

add_executable(smooth smooth.c)
target_link_libraries(smooth PRIVATE pyconv::pyconv)
