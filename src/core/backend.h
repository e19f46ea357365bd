// All that the device-free core asks of a device. Kernels neither allocate nor synchronise.
#pragma once

#include <functional>
#include <span>

#include "core/context.h"
#include "core/conv.h"
#include "core/four_axes.h"
#include "core/patches.h"
#include "core/pool.h"
#include "core/sweep.h"

namespace pyconv {

struct Backend {
  std::span<const ConvAlgorithm* const> conv_algorithms;
  void (*pool)(const PoolProblem&, const PoolData&, const Context&);
  void (*patches)(const PatchProblem&, const void* source, void* target, const Context&);
  // Scratch for partial sums. With less than this, which is at most `limit`, a sweep is slower.
  size_t (*sweep_scratch_size)(const Sweep&, size_t limit);
  void (*sweep)(const Sweep&, void* const* operands, size_t scratch_size, const Context&);

  // Makes the device current and calls body(workspace), first allocating `size` bytes for the
  // duration if `workspace` is null.
  void (*enter)(int device, void* stream, std::byte* workspace, size_t size,
                const std::function<void(std::byte*)>& body);

  void (*four_axes)(const FourAxisProblem&, const Context&);
};

const Backend& cpu_backend();
// In a build without CUDA it is empty.
const Backend& cuda_backend();
// Fails, saying why, unless there is such a GPU.
void require_gpu(int device);

}  // namespace pyconv
