if(NOT PYCONV_CUDA)
  target_sources(pyconv PRIVATE absent.cpp)
  return()
endif()

# Sources named *_sm90.cu use Hopper's own instructions, which no other card can run. The rest are
# compiled once, to sm_80 PTX, and assembled for each card; newer ones compile the PTX on first use.
set(PYCONV_GPU_CODE "sm_80,sm_90,compute_80" CACHE STRING "What to make of the portable kernels")
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu *.cpp)
list(FILTER sources EXCLUDE REGEX "absent.cpp$")
add_library(cuda_backend OBJECT ${sources})
foreach(source ${sources})
  if(source MATCHES "_sm90.cu$")
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
  elseif(source MATCHES ".cu$")
    set_property(SOURCE ${source} PROPERTY COMPILE_OPTIONS
      --gpu-architecture=compute_80 --gpu-code=${PYCONV_GPU_CODE})
  endif()
endforeach()
target_compile_options(cuda_backend PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--compress-mode=size;-Xptxas=-warn-spills>")
target_include_directories(cuda_backend SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(pyconv PRIVATE cuda_backend ${CMAKE_DL_LIBS})
