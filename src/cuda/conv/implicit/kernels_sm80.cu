// The kernels for any card from sm_80 on.
#include "cuda/conv/implicit/architecture.cuh"
#include "cuda/conv/implicit/mma_engine.cuh"

namespace pyconv::cuda::implicit {

const Architecture kSm80 = architecture<MmaEngine, 32, 64>();

}  // namespace pyconv::cuda::implicit
