find_package(OpenMP REQUIRED COMPONENTS CXX)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(PYCONV_INSTRUCTION_SETS baseline avx2 avx512 CACHE STRING "From the oldest to the newest")
else()
  set(PYCONV_INSTRUCTION_SETS baseline CACHE STRING "From the oldest to the newest")
endif()
set(baseline_flags "")
set(avx2_flags -march=x86-64-v3)
set(avx512_flags -march=x86-64-v4 -mprefer-vector-width=512)

# These are compiled once. Every other source is compiled for each instruction set.
set(common checksum.cpp conv/definition.cpp dispatch.cpp filter/direct.cpp generic.cpp threads.cpp)
add_library(cpu_common OBJECT ${common})
target_compile_definitions(cpu_common PRIVATE PYCONV_ISA=common)
target_link_libraries(cpu_common PUBLIC OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_libraries(pyconv PRIVATE cpu_common)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cpp)
# Every processor with AMX has AVX-512, so only that set has the algorithm.
file(GLOB amx CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" conv/amx/*.cpp)
list(REMOVE_ITEM kernels ${common} ${amx} conv/no_amx.cpp)
set(baseline_sources conv/no_amx.cpp)
set(avx2_sources conv/no_amx.cpp)
set(avx512_sources ${amx})

# The linker keeps the first copy of an inline function that it meets, so linking the oldest
# instruction set first means that none calls into code built for a newer one.
foreach(isa ${PYCONV_INSTRUCTION_SETS})
  add_library(cpu_${isa} OBJECT ${kernels} ${${isa}_sources})
  target_compile_options(cpu_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast -fno-math-errno -Wno-psabi)
  target_compile_definitions(cpu_${isa} PRIVATE PYCONV_ISA=${isa})
  target_link_libraries(cpu_${isa} PRIVATE OpenMP::OpenMP_CXX)
  string(TOUPPER ${isa} upper)
  target_compile_definitions(cpu_common PRIVATE PYCONV_HAS_${upper})
  target_link_libraries(pyconv PRIVATE cpu_${isa})
endforeach()

# Beside AVX2, the baseline serves only old processors. It is then compiled for size, but for its
# innermost loops.
if(TARGET cpu_baseline AND TARGET cpu_avx2)
  set_target_properties(cpu_baseline PROPERTIES IS_SMALL ON)
  target_compile_options(cpu_baseline PRIVATE "$<$<CONFIG:Release>:-Os;-includecpu/small.h>")
endif()
set(is_small "$<BOOL:$<TARGET_PROPERTY:IS_SMALL>>")
optimize($<${is_small}:-O3> conv/microkernel.cpp filter/reduce.cpp)

# These gain nothing from more inlining. Only some need loops of unknown length in vectors.
set(vectorized
  conv/panels.cpp conv/scatter.cpp conv/thin.cpp conv/weight_gradient.cpp conv/winograd/data.cpp
  conv/winograd/weights.cpp elementwise/map_reduce.cpp fft/sums.cpp norm/norm.cpp
  norm/statistics.cpp norm/worker.cpp)
optimize(-O2 filter/direct.cpp filter/load.cpp generic.cpp)
optimize($<$<NOT:${is_small}>:-O2>
  conv/absent_terms.cpp conv/fft.cpp conv/winograd/repair.cpp conv/winograd/weight_guard.cpp
  filter/tiled.cpp patches/patches.cpp pool/runs.cpp pool/tiling.cpp strided.cpp ${vectorized})
optimize(-fvect-cost-model=dynamic ${vectorized})
optimize($<$<NOT:${is_small}>:-fpeel-loops> fft/sums.cpp)
# Cost models, last resorts, and sources that only steer kernels.
optimize(-Os
  conv/definition.cpp conv/direct.cpp conv/winograd/sampled_bound.cpp conv/work.cpp fft/tiling.cpp
  filter/spoilt_weights.cpp filter/tiling.cpp pool/lines.cpp pool/plain.cpp)
