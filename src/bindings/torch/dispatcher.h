/* Puts pyconv's convolution, pooling, upsampling and norms into PyTorch's dispatcher, as the CPU
 * and CUDA kernels of ATen's own operators. That is below autograd, autocast, torch.func, tracing
 * and export, so none of them sees a difference. The Python bindings call these functions, one at a
 * time. */
#pragma once

#include "pyconv/pyconv.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Registers the kernels with the PyTorch that is already loaded. Returns NULL, or why it cannot. */
const char* pyconv_torch_install(void);
void pyconv_torch_remove(void);

typedef struct pyconv_torch_call {
  const char* operation;
  const pyconv_tensor* input; /* its dtype is all zero if pyconv has no use for it */
  int32_t window_rank;
  const int64_t* window; /* a convolution's weight shape, a pool's kernel, or an upsampled size */
  int32_t on_pyconv;
  const char* why; /* pyconv's algorithms, or the reason that PyTorch kept the call */
} pyconv_torch_call;

/* `observer` is told of each call, on the thread that makes it. NULL stops that. */
void pyconv_torch_observe(void (*observer)(const pyconv_torch_call*));

#ifdef __cplusplus
}
#endif
