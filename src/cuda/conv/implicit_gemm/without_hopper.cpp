// Stands in for Hopper's kernels in a build for other cards.
#include "cuda/conv/implicit_gemm/sm80/arguments.h"

namespace pyconv::cuda::implicit {

const Family kSm90{.refusal = [](const Product&) { return "it needs a Hopper GPU"; }};
const Architecture kHopperKernels{};

}  // namespace pyconv::cuda::implicit
