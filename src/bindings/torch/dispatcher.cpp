#include "bindings/torch/dispatcher.h"

#include <stdexcept>
#include <string>

#include "bindings/torch/call.h"

using namespace pyconv::torch;

namespace {

// Later versions of PyTorch keep to the stack convention of the version that a kernel names.
constexpr uint64_t kShimVersion = uint64_t{2} << 56 | uint64_t{10} << 48;

using NamedKernel = std::pair<const char*, Kernel*>;
constexpr NamedKernel kKernels[] = {
    {"_convolution", convolution},
    {"convolution_backward", convolution_backward},
    {"max_pool2d_with_indices", Pooling<2>::max},
    {"max_pool2d_with_indices_backward", Pooling<2>::max_backward},
    {"max_pool3d_with_indices", Pooling<3>::max},
    {"max_pool3d_with_indices_backward", Pooling<3>::max_backward},
    {"avg_pool2d", Pooling<2>::avg},
    {"avg_pool2d_backward", Pooling<2>::avg_backward},
    {"avg_pool3d", Pooling<3>::avg},
    {"avg_pool3d_backward", Pooling<3>::avg_backward},
    {"upsample_nearest2d", Upsampling<2, false>::forward},
    {"upsample_nearest2d_backward", Upsampling<2, false>::backward},
    {"upsample_nearest3d", Upsampling<3, false>::forward},
    {"upsample_nearest3d_backward", Upsampling<3, false>::backward},
    {"_upsample_nearest_exact2d", Upsampling<2, true>::forward},
    {"_upsample_nearest_exact2d_backward", Upsampling<2, true>::backward},
    {"_upsample_nearest_exact3d", Upsampling<3, true>::forward},
    {"_upsample_nearest_exact3d_backward", Upsampling<3, true>::backward},
    {"native_batch_norm", batch_norm},
    {"_native_batch_norm_legit", tracked_batch_norm},
    {"_native_batch_norm_legit.no_stats", untracked_batch_norm},
    {"native_batch_norm_backward", batch_norm_backward},
    {"native_group_norm", group_norm},
    {"native_group_norm_backward", group_norm_backward},
    {"native_layer_norm", layer_norm},
    {"native_layer_norm_backward", layer_norm_backward},
};
constexpr NamedKernel kCudnnKernels[] = {
    {"cudnn_batch_norm", cudnn_batch_norm},
    {"cudnn_batch_norm_backward", cudnn_batch_norm_backward},
};

// Deleting a library brings back the kernels that it replaced.
std::vector<void*> libraries;

void install(const char* key, std::span<const NamedKernel> kernels) {
  void* library;
  if (shim.new_library("aten", key, "pyconv.torch.accelerate", 0, &library))
    throw std::runtime_error("PyTorch refused a library of kernels");
  libraries.push_back(library);
  for (const auto& [name, kernel] : kernels)
    if (shim.add_kernel(library, name, kernel, kShimVersion))
      throw std::runtime_error(std::string("PyTorch refused a kernel for ") + name);
}

}  // namespace

const char* pyconv_torch_install() {
  if (!libraries.empty()) return nullptr;
  try {
    load_libtorch();
    install("CPU", kKernels);
    const bool built_with_cuda = pyconv_algorithm_name(PYCONV_CONV, PYCONV_CUDA, 0);
    if (built_with_cuda && shim.current_stream) {
      install("CUDA", kKernels);
      install("CUDA", kCudnnKernels);
    }
    return nullptr;
  } catch (const std::exception& error) {
    pyconv_torch_remove();
    static std::string message;
    return (message = error.what()).c_str();
  }
}

void pyconv_torch_remove() {
  for (void* library : std::exchange(libraries, {})) shim.delete_library(library);
}

void pyconv_torch_observe(void (*tell)(const pyconv_torch_call*)) { observer = tell; }
