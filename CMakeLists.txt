cmake_minimum_required(VERSION 3.26)
project(pyconv VERSION 0.1.0 LANGUAGES C CXX)

# Under pip, cmake/gpu_build.py chooses these three.
find_program(CMAKE_CUDA_COMPILER nvcc)
set(PYCONV_CUDA "${CMAKE_CUDA_COMPILER}" CACHE BOOL "Build the GPU back end")
set(PYCONV_GPU_CODE "" CACHE STRING "The cards to compile for, such as sm_86,sm_90, or all")
if(PYCONV_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # src/cuda names its own
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
  if(EXISTS "${nvcc_folder}/../lib/libcudart_static.a")  # PyPI's nvcc looks only in lib64
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L${nvcc_folder}/../lib")
  endif()
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
    message(FATAL_ERROR "The GPU back end needs nvcc 13; -DPYCONV_CUDA=OFF leaves it out")
  endif()
else()
  message(NOTICE "pyconv: building for the CPU only")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
foreach(language C CXX CUDA)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories(include src)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

# The core library, which needs no Python.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/core/*.cpp)
add_library(pyconv SHARED ${core_sources})
set_source_files_properties(src/core/api/entry_points.cpp PROPERTIES
  COMPILE_DEFINITIONS PYCONV_VERSION="${PROJECT_VERSION}")
target_link_options(pyconv PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)
include(cmake/package.cmake)

option(PYCONV_PYTHON "Build the Python bindings" ON)
if(PYCONV_PYTHON)
  include(cmake/bindings.cmake)
endif()
