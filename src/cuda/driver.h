// The CUDA driver's functions, found at run time so that pyconv loads on a machine with no driver.
#pragma once

#include <cuda.h>

#include "core/api/error.h"
#include "cuda/runtime.h"

namespace pyconv::cuda {

template <class Function>
Function* driver_function(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(address);
}

// PYCONV_DRIVER(cuFunction)(arguments) looks the function up once, and calls it.
#define PYCONV_DRIVER(name)                                              \
  [] {                                                                   \
    static const auto function = driver_function<decltype(name)>(#name); \
    return function;                                                     \
  }()

// The runtime numbers the errors that it shares with the driver in the same way.
inline void check(CUresult status) { check(cudaError_t(status)); }

}  // namespace pyconv::cuda
