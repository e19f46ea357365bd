// Instructions for data that passes through once, or from one block to another.
#pragma once

#include "cuda/device/ptx.cuh"

namespace pyconv::cuda::ptx {

// How L2 is to treat the lines of an access. Those of a last use are the first to be evicted.
PYCONV_DEVICE uint64_t cache_policy(bool is_last_use) {
  uint64_t policy = 0;
#if __CUDA_ARCH__ >= 800
  if (is_last_use) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
#endif
  return policy;
}

// Starts copying an Item of 4, 8 or 16 bytes to shared memory, of which only `size` are read.
// Turing finishes the copy at once.
template <class Item>
PYCONV_DEVICE void stream_in(Item* target, const void* source, uint64_t policy,
                             int size = sizeof(Item)) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Item) == 16) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                     shared_address(target)),
                 "l"(source), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)),
                 "l"(source), "n"(sizeof(Item)), "r"(size)
                 : "memory");
  }
#else
  if (size == 2) {
    *reinterpret_cast<uint16_t*>(target) = *static_cast<const uint16_t*>(source);
  } else {
    *target = *static_cast<const Item*>(source);
  }
#endif
}

// A word that another block may be writing, or reading. Each word is atomic, and none is ordered.
PYCONV_DEVICE uint64_t load_relaxed(const uint64_t* source) {
  uint64_t word;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(source) : "memory");
  return word;
}
PYCONV_DEVICE void load_relaxed(const uint64_t* source, uint64_t& first, uint64_t& second) {
  asm volatile("ld.relaxed.gpu.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(source)
               : "memory");
}
PYCONV_DEVICE void store_relaxed(uint64_t* target, uint64_t word) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(target), "l"(word) : "memory");
}

}  // namespace pyconv::cuda::ptx
