#include <algorithm>

#include "core/api/error.h"
#include "cuda/described.h"

namespace pyconv::cuda {
namespace {

void check_limits(const Device& device, const Grid& grid) {
  const bool needs_hopper = grid.starts_early || grid.cluster > 1;
  if (grid.blocks < 1 || grid.threads < 1 || grid.threads > 1024 || grid.shared_bytes < 0 ||
      grid.shared_bytes > device.shared_bytes || (needs_hopper && device.architecture < 90) ||
      grid.cluster > 8 || grid.blocks % grid.cluster != 0) {
    fail(PYCONV_ERROR_CUDA, "an sm_", device.architecture, " card cannot launch ", grid.blocks,
         " blocks of ", grid.threads, " threads and ", grid.shared_bytes,
         " bytes of shared memory");
  }
}

}  // namespace

void launch_entry(const void* entry, Grid grid, const Context& context, const void* arguments) {
  if (grid.blocks > INT32_MAX) fail(PYCONV_ERROR_UNSUPPORTED, "the problem is too large for a GPU");
  if (const Device* device = LaunchTarget::current()) {
    check_limits(*device, grid);
    if (device->is_described) return;
    // The limit belongs to the kernel, so every thread must ask for the same. A kernel that takes
    // more than 99 KiB always takes as much.
    if (grid.shared_bytes > 48 << 10) {
      check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 std::clamp(99 << 10, grid.shared_bytes, device->shared_bytes)));
    }
  }
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid.starts_early) {
    attributes[count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                           .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (grid.cluster > 1) {
    attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                           .val = {.clusterDim = {unsigned(grid.cluster), 1, 1}}};
  }
  const cudaLaunchConfig_t configuration{.gridDim = dim3(grid.blocks),
                                         .blockDim = dim3(grid.threads),
                                         .dynamicSmemBytes = size_t(grid.shared_bytes),
                                         .stream = static_cast<cudaStream_t>(context.stream),
                                         .attrs = attributes,
                                         .numAttrs = count};
  check(cudaLaunchKernelExC(&configuration, entry, const_cast<void**>(&arguments)));
}

}  // namespace pyconv::cuda
