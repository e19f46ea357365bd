// Parts of the implicit products' work, for the cost model (cuda/conv/work.h).
#pragma once

#include "cuda/conv/implicit_gemm/lowering.h"
#include "cuda/conv/work.h"

namespace pyconv::cuda::implicit {

// Counts the steps and tiles of a portable kernel that runs `times` over, and returns the cycles of
// its products.
double count_portable_kernel(Work&, const Family&, const Product&, int splits, double times);

// Counts the results that the epilogue stores one by one, and the sectors that it fills only in
// part. A row of the product is `step` pixels from the next.
void count_stray_results(Work&, const ConvProblem&, const Lowering&, const Product&, int step);

}  // namespace pyconv::cuda::implicit
