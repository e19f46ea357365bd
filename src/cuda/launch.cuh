// Launching a kernel.
#pragma once

#include <type_traits>

#include "core/error.h"
#include "cuda/runtime.h"

namespace pyconv::cuda {

inline constexpr int kMostSharedBytes = 99 << 10;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// Every kernel takes one struct, and a one-dimensional grid.
template <class Arguments>
void launch(void (*kernel)(Arguments), Grid grid, const Context& context,
            const std::type_identity_t<Arguments>& arguments) {
  if (grid.blocks > INT32_MAX) fail(PYCONV_ERROR_UNSUPPORTED, "the problem is too large for a GPU");
  const void* entry = reinterpret_cast<const void*>(kernel);
  // The limit belongs to the kernel, so every thread must ask for the same: what any card allows.
  if (grid.shared_bytes > 48 << 10) {
    check(
        cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes));
  }
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  check(cudaLaunchKernel(entry, grid.blocks, grid.threads, pointers, grid.shared_bytes,
                         static_cast<cudaStream_t>(context.stream)));
}

}  // namespace pyconv::cuda
