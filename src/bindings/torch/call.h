// One call of an operator: it runs on pyconv, or is left to PyTorch's own kernel for a reason.
//
// PyTorch is left every call that is wrong or that it might refuse, so its errors stay its own.
#pragma once

#include <atomic>
#include <initializer_list>

#include "bindings/torch/dispatcher.h"
#include "bindings/torch/values.h"

namespace pyconv::torch {

// Why PyTorch keeps a call. Null means that it does not.
using Reason = const char*;

inline constexpr Reason kOddArguments = "its arguments are wrong, or outside the usual range";
inline constexpr int kMaxRank = 8;

// A dense result that is yet to be allocated. One of rank 0 is not wanted.
struct Result {
  Result() = default;
  Result(const Tensor& model, std::span<const int64_t> shape, bool channels_last);
  Result(const Tensor& model, bool channels_last)
      : Result(model, {model.shape, size_t(model.ndim)}, channels_last) {}

  Result with(pyconv_dtype other) const {
    Result result = *this;
    result.dtype = other;
    return result;
  }
  pyconv_tensor layout() const { return {nullptr, device, rank, dtype, shape, strides}; }

  pyconv_device device;
  pyconv_dtype dtype;
  int rank = 0;
  int64_t shape[kMaxRank], strides[kMaxRank];
};

// Checks that these have elements, of one floating-point type. Undefined ones pass,
// except for the first.
Reason check_operands(std::initializer_list<const Tensor*> operands);

struct Call {
  using Tensors = std::initializer_list<const pyconv_tensor*>;

  // Runs it on PyTorch's stream and in its memory, and puts the results on the stack. The plan's
  // further outputs, `updated`, are written in place.
  Reason run(pyconv_op op, const pyconv_options& options, Tensors inputs,
             std::span<const Result> results, Tensors updated = {});

  // The same for a functor (core/elementwise/functors.h) that writes its result through `view`.
  Reason map(const char* functor, const pyconv_tensor& source, const Result& result,
             const pyconv_tensor& view);

  // Whether there is a reason to leave it to PyTorch, which is then reported.
  bool is_kept(Reason reason) const;

  Word* stack;
  const char* operation;  // null for a step that is not reported
  const Tensor& input;
  Ints window{};
  bool adds_batch = false;  // its tensors have no batch axis, which pyconv needs
};

inline std::atomic<void (*)(const pyconv_torch_call*)> observer;

// The kernels, named for ATen's operators.
Kernel convolution, convolution_backward;
Kernel batch_norm, tracked_batch_norm, untracked_batch_norm, batch_norm_backward;
Kernel cudnn_batch_norm, cudnn_batch_norm_backward;
Kernel group_norm, group_norm_backward, layer_norm, layer_norm_backward;
template <int kAxes>
struct Pooling {
  static Kernel max, max_backward, avg, avg_backward;
};
template <int kAxes, bool kIsExact>
struct Upsampling {
  static Kernel forward, backward;
};

}  // namespace pyconv::torch
