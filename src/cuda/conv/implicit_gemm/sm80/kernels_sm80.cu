// The kernels for any card.
#include "cuda/conv/implicit_gemm/sm80/architecture.cuh"

namespace pyconv::cuda::implicit {

const Architecture kPortableKernels =
    architecture<32, Math::kFloat64, Math::kFloat32, Math::k3xTf32, Math::kTf32, Math::kFloat16,
                 Math::kBFloat16>();

}  // namespace pyconv::cuda::implicit
