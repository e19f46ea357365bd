// The algorithm for few channels on one side, with vectors across the many that a pass reads. An
// image's element has a vector of sums, whose lanes are added up at the end. Its loops are those of
// the implicit product: panels.cpp and weight_gradient.cpp.
#include "cpu/conv/costs.h"
#include "cpu/conv/passes.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {

const ConvAlgorithm kDot{.name = "dot",
                         .refusal = [](const ConvProblem&) -> const char* { return nullptr; },
                         .reluctance = by_cost<Method::kDot>,
                         .scratch_size = product_scratch_size<Across::kChannels>,
                         .run = run_product<Across::kChannels>,
                         .mixes_orders = true,
                         .fuses_input = reads_x,
                         .fuses_epilogue = always,
                         .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
