// Ways to say what the compiler would otherwise do with more instructions, or more registers.
#pragma once

#include "cuda/device/ptx.cuh"

namespace pyconv::cuda {

// Keeps it from working a number out again, or early.
PYCONV_DEVICE int opaque(int number) {
  asm volatile("" : "+r"(number));
  return number;
}

// Tells it that all lanes have this number, so that what follows from it can be in uniform
// registers.
PYCONV_DEVICE int uniform(int number) { return __shfl_sync(~0u, number, 0); }

// The address `count` steps of so many bytes further on in global memory, by one instruction.
template <class T>
PYCONV_DEVICE T* advanced(T* address, int count, int bytes) {
  char* sum;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(sum) : "r"(count), "r"(bytes), "l"(address));
  __builtin_assume(__isGlobal(sum));
  return reinterpret_cast<T*>(sum);
}

}  // namespace pyconv::cuda
