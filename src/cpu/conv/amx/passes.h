// The passes of the `amx` algorithm.
#pragma once

#include "core/conv/problem.h"

namespace pyconv::cpu::PYCONV_ISA::amx {

inline constexpr int64_t kMaxPhases = 256;

struct Estimate {
  double steps;  // of product.h, in the whole pass
  size_t scratch_size;
};

// Forward and backward-data.
Estimate estimate_data(const ConvProblem&);
void run_data(const ConvProblem&, const ConvData&, const Context&);

// Backward-weight. If a sum is NaN it returns false, and has left alone a w that it should add to.
Estimate estimate_weights(const ConvProblem&);
bool run_weights(const ConvProblem&, const ConvData&, const Context&);

}  // namespace pyconv::cpu::PYCONV_ISA::amx
