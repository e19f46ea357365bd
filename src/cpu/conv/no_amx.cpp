// The row of amx/algorithm.cpp, for the instruction sets that are built without it.
#include "core/conv/problem.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {

const ConvAlgorithm kAmx{.name = "amx",
                         .refusal = [](const ConvProblem&) { return "it needs a CPU with AMX"; },
                         .mixes_orders = true};

}  // namespace pyconv::cpu::PYCONV_ISA
