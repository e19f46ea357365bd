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

# A release has no unused code, aligns only loops, and has no unwind tables where nothing throws.
set(lean -ffunction-sections -fdata-sections -falign-functions=1 -falign-jumps=1
  -fno-asynchronous-unwind-tables -fno-dwarf2-cfi-asm)
add_compile_options("$<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:C,CXX>>:${lean}>"
  "$<$<AND:$<CONFIG:Release>,$<COMPILE_LANGUAGE:CXX>>:-fno-rtti>")
add_link_options(LINKER:--gc-sections)

# A release is compiled with -O3, which pays only in inner loops. This lowers it for some sources.
function(optimize level)
  set_property(SOURCE ${ARGN} APPEND PROPERTY COMPILE_OPTIONS "$<$<CONFIG:Release>:${level}>")
endfunction()

# The core library, which needs no Python.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/core/*.cpp)
add_library(pyconv SHARED ${core_sources})
optimize(-O2 src/core/plan/plan.cpp src/core/staging/execution.cpp src/core/staging/staging.cpp)
list(FILTER core_sources INCLUDE REGEX "/(planner|staged|steps|choice|geometry).cpp$")
optimize(-Os ${core_sources})  # these run once for a plan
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
