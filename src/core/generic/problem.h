// Any windowed operation, as the generic kernel sees it. That kernel makes an element at a time and
// needs no scratch, whatever the strides, types and padding, on up to four spatial axes.
#pragma once

#include "core/elementwise/activation.h"
#include "core/plan/device.h"
#include "core/tensor/padding.h"
#include "core/tensor/storage.h"
#include "core/tensor/window.h"

namespace pyconv {

// x is the image that the window slides over and y has an element for each window, in gradients
// too.
enum class GenericOp : uint8_t {
  kForward,          // x, w, and the epilogue's operands -> y
  kBackwardData,     // y, w, and the epilogue's operands -> x
  kBackwardWeight,   // x, y -> w
  kMax,              // x -> y and indices, either of which may be null
  kCheckIndices,     // indices -> an error, if one lies outside its window
  kMaxBackward,      // y, and indices or else the pooled image in w -> x
  kAverage,          // x -> y
  kAverageBackward,  // y -> x
  kToColumns,        // x -> y, which also has an axis for each axis of the kernel
  kFromColumns,      // y -> x
};

struct GenericProblem {
  // Of a tensor: batch or filter, channel, four of position and, in columns, four of tap.
  static constexpr int kRank = 10;
  // A complex one is described by its real parts, each of which is followed by the imaginary part.
  struct Operand {
    void* data;
    DType dtype;
    Storage storage;
    int part;  // the stride from a real part to the imaginary one
    int64_t strides[kRank];
  };

  GenericOp op;
  bool is_padded;  // if not, taps in the padding are left out
  Padding padding;
  bool exclude_padding;
  int64_t divisor;  // if not zero, it replaces the count of taps
  int64_t groups;
  bool conjugates_w;  // as in a ConvProblem
  Activation activation;

  Device device;
  Axis axes[4];  // missing ones come first
  int64_t batch, group_channels, group_filters;
  Operand x, y, w, indices, scale, bias, residual;
  bool is_complex, accumulate;

  // The result's sizes, and its axes from the innermost in memory outwards.
  int64_t sizes[kRank], elements;
  int nesting[kRank];
};

}  // namespace pyconv
