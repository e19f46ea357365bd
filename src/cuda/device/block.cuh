// How the threads of a block work together: through its shared memory, and across a warp.
#pragma once

#include "cuda/device/ptx.cuh"

namespace pyconv::cuda {

// The array that starts so many bytes into the block's shared memory.
template <class T>
PYCONV_DEVICE T* shared(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

PYCONV_DEVICE bool leads_warp() { return threadIdx.x % 32 == 0; }

// Joins the values of all lanes, in a fixed order. Every lane gets the result.
template <class T>
PYCONV_DEVICE T over_warp(T value, auto join) {
#pragma unroll
  for (int half = 16; half > 0; half /= 2) value = join(value, __shfl_xor_sync(~0u, value, half));
  return value;
}

}  // namespace pyconv::cuda
