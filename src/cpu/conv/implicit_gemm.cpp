// The general algorithm: a matrix product that reads a padded stage of the image in place of a
// column matrix, with vectors across the filters. Its loops are panels.cpp and weight_gradient.cpp.
#include "cpu/conv/passes.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {

const ConvAlgorithm kImplicitGemm{
    .name = "implicit_gemm",
    .refusal = [](const ConvProblem&) -> const char* { return nullptr; },
    .scratch_size = product_scratch_size<Across::kFilters>,
    .run = run_product<Across::kFilters>,
    .mixes_orders = true,
    .fuses_input = reads_x,
    .fuses_epilogue = always,
    .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
