// Single instructions that C++ cannot name.
#pragma once

#include <cstddef>
#include <cstdint>

#define PYCONV_DEVICE __device__ __forceinline__

namespace pyconv::cuda {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

namespace ptx {

// ---- Numbers ----

PYCONV_DEVICE float to_float(Float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Each is good to two units in the last place, and takes subnormal numbers for zero.
PYCONV_DEVICE float exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

PYCONV_DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// ---- Addresses ----

// pointer + elements, in global memory. It is one instruction; left to itself, the compiler takes
// the sum apart and spends four.
template <class T>
PYCONV_DEVICE T* offset(T* pointer, int elements) {
  T* sum;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(sum) : "r"(elements), "n"(sizeof(T)), "l"(pointer));
  __builtin_assume(__isGlobal(sum));
  return sum;
}

template <class T>
PYCONV_DEVICE T* offset(T* pointer, int64_t elements) {
  return pointer + elements;
}

PYCONV_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Shared memory ----

// The block's dynamic shared memory.
PYCONV_DEVICE std::byte* shared_memory() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return dynamic_shared;
}

PYCONV_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Loads four matrices of 8 rows by 16 bytes. Lane 8 m + r names row r of matrix m, and lane 4 r + i
// receives word i of each one's row r.
template <bool kTransposed = false>
PYCONV_DEVICE void load_matrices(uint32_t (&words)[4], uint32_t row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
  }
}

// Transposes one such matrix of 16-bit elements across the warp.
PYCONV_DEVICE uint32_t transpose_matrix(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

}  // namespace ptx
}  // namespace pyconv::cuda

// The instructions that came with sm_80, or stand-ins for them.
#if __CUDA_ARCH__ == 750
#include "cuda/device/ptx_turing.cuh"
#else
#include "cuda/device/ptx_ampere.cuh"
#endif
