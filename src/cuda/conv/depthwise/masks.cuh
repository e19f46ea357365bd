// The depthwise kernels load zeros for what lies outside the image. Those are no terms, but they
// would make a NaN of a weight or a gradient that is not finite. So each kernel has a second form,
// with masks that leave them out, which runs if the first finds such a number.
#pragma once

#include "cuda/device/ptx.cuh"

namespace pyconv::cuda {

// threadIdx.z is 0. It keeps the compiler from holding the first form's indices for the second.
template <bool kMasks>
PYCONV_DEVICE int thread_index() {
  return threadIdx.x + (kMasks ? threadIdx.z : 0);
}

}  // namespace pyconv::cuda
