// What pyconv uses of PyTorch. It is all looked up by name at run time, so one build, made without
// PyTorch's headers, serves version 2.10 and later.
//
// Registration, tensors and streams go through the stable C shim. The shim cannot call a kernel
// that has been replaced, read the TF32 setting, say which memory format a convolution has, or
// allocate without a second trip through the dispatcher, and it turns exceptions into status codes.
// For those jobs we call functions that ATen exports in C++. Their names spell out their
// parameters, so one that changes is not found, and `accelerate` says so.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "pyconv/pyconv.h"

namespace pyconv::torch {

// ---- ATen's types, as far as they are passed to its functions ----

// at::Tensor: one counted pointer. The destructor makes a function return it in memory, as ATen's
// do. The shim's handle to a tensor is the address of one on the heap.
struct AtTensor {
  void* impl;
  ~AtTensor() {}
};

// IntArrayRef, and SymIntArrayRef where no number is negative.
struct Ints {
  const int64_t* data;
  size_t size;
};

struct AtDevice {
  int8_t type, index;
};

using Mask = std::array<bool, 3>;  // which of three gradients are wanted

// ---- Functions ----

using Word = uint64_t;  // StableIValue: an argument or a result on a kernel's stack
using Kernel = void(Word* stack, uint64_t argument_count, uint64_t result_count);

// The functions that return int32_t give 0 on success.
struct Shim {
  int32_t (*new_library)(const char* space, const char* key, const char* file, uint32_t line,
                         void** library);
  int32_t (*add_kernel)(void* library, const char* name, Kernel*, uint64_t version);
  int32_t (*delete_library)(void* library);

  int32_t (*list_size)(Word list, size_t*);
  int32_t (*list_item)(Word list, size_t index, Word*);
  int32_t (*delete_list)(Word list);

  int32_t (*new_undefined)(AtTensor**);
  int32_t (*delete_tensor)(AtTensor*);
  int32_t (*is_defined)(AtTensor*, bool*);
  int32_t (*rank)(AtTensor*, int64_t*);
  int32_t (*shape)(AtTensor*, const int64_t**);
  int32_t (*strides)(AtTensor*, const int64_t**);
  int32_t (*dtype)(AtTensor*, int32_t*);
  int32_t (*device_type)(AtTensor*, int32_t*);
  int32_t (*device_index)(AtTensor*, int32_t*);
  int32_t (*data)(AtTensor*, void**);  // which leaves a copy-on-write tensor shared
  int32_t (*writable_data)(AtTensor*, void**);
  int32_t (*copy)(AtTensor* to, AtTensor* from, int32_t non_blocking);

  int32_t (*thread_count)(uint32_t*);
  int32_t (*current_stream)(int32_t device, void**);  // null unless PyTorch has CUDA

  int32_t cpu, cuda;
  std::array<std::pair<int32_t, pyconv_dtype>, 6> dtypes;
};

// PyTorch's own kernels and settings. They throw its exceptions, which pass through ours to Python.
struct Aten {
  using T = const AtTensor&;
  using Maybe = const std::optional<AtTensor>&;
  using Three = std::tuple<AtTensor, AtTensor, AtTensor>;

  AtTensor (*empty_on_cpu)(Ints shape, Ints strides, int8_t dtype, bool pinned);
  AtTensor (*empty_on_gpu)(Ints shape, Ints strides, int8_t dtype, std::optional<AtDevice>);

  AtTensor (*convolution)(T x, T w, Maybe bias, Ints stride, Ints padding, Ints dilation,
                          bool transposed, Ints output_padding, int64_t groups, bool benchmark,
                          bool deterministic, bool use_cudnn, bool allow_tf32);
  // By whether it is CUDA's, which also selects the device.
  Three (*convolution_backward[2])(T dy, T x, T w, std::optional<Ints> bias_shape, Ints stride,
                                   Ints padding, Ints dilation, bool transposed,
                                   Ints output_padding, int64_t groups, Mask);

  int (*conv_backend)(T x, T w, Maybe bias, Ints stride, Ints padding, Ints dilation,
                      bool transposed, Ints output_padding, const int64_t& groups,
                      std::optional<Ints> bias_shape);
  int8_t (*conv_memory_format)(T x, T w, int backend);  // 0 is contiguous

  static constexpr int kConv = 1;  // at::Float32Op::CONV
  void* context;
  bool (*uses_cudnn)(void* context);
  bool (*allows_tf32)(void* context, std::optional<int> operation);

  bool (*has_names)(const void* impl);  // null once PyTorch has no named tensors

  struct Pools {
    std::tuple<AtTensor, AtTensor> (*max)(T x, Ints kernel, Ints stride, Ints padding,
                                          Ints dilation, bool ceil_mode);
    AtTensor (*max_backward)(T dy, T x, Ints kernel, Ints stride, Ints padding, Ints dilation,
                             bool ceil_mode, T indices);
    AtTensor (*avg)(T x, Ints kernel, Ints stride, Ints padding, bool ceil_mode, bool count_padding,
                    std::optional<int64_t> divisor);
    AtTensor (*avg_backward)(T dy, T x, Ints kernel, Ints stride, Ints padding, bool ceil_mode,
                             bool count_padding, std::optional<int64_t> divisor);
  } pools[2][2];  // by whether they are CUDA's, and whether they have three axes

  template <class... Scales>
  struct Upsampling {
    AtTensor (*forward)(T x, Ints size, Scales...);
    AtTensor (*backward)(T dy, Ints size, Ints x_shape, Scales...);
  };
  using Scale = std::optional<double>;
  using Upsamplings = std::pair<Upsampling<Scale, Scale>, Upsampling<Scale, Scale, Scale>>;
  Upsamplings upsamplings[2][2];  // by whether they are CUDA's, and whether they are "exact"

  struct Norms {
    Three (*batch)(T x, Maybe weight, Maybe bias, Maybe running_mean, Maybe running_var,
                   bool training, double momentum, double eps);
    Three (*batch_backward)(T dy, T x, Maybe weight, Maybe running_mean, Maybe running_var,
                            Maybe mean, Maybe rstd, bool training, double eps, Mask);
    Three (*group)(T x, Maybe weight, Maybe bias, int64_t batch, int64_t channels, int64_t pixels,
                   int64_t groups, double eps);
    Three (*group_backward)(T dy, T x, T mean, T rstd, Maybe weight, int64_t batch,
                            int64_t channels, int64_t pixels, int64_t groups, Mask);
    Three (*layer)(T x, Ints shape, Maybe weight, Maybe bias, double eps);
    Three (*layer_backward)(T dy, T x, Ints shape, T mean, T rstd, Maybe weight, Maybe bias, Mask);
  } norms[2];  // by whether they are CUDA's

  std::tuple<AtTensor, AtTensor, AtTensor, AtTensor> (*cudnn_batch_norm)(
      T x, T weight, Maybe bias, Maybe running_mean, Maybe running_var, bool training,
      double momentum, double eps);
  Three (*cudnn_batch_norm_backward)(T x, T dy, T weight, Maybe running_mean, Maybe running_var,
                                     Maybe mean, Maybe rstd, double eps, T reserve);
};

inline Shim shim;
inline Aten aten;

// Fills in `shim` and `aten`, or throws.
void load_libtorch();

}  // namespace pyconv::torch
