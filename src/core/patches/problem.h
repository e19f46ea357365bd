// im2col and col2im, as the kernels see them.
//
//   im2col  columns[n, row(c, t), o] = image[n, c, source(o, t)], or what the padding holds
//   col2im  image[n, c, i] = sum over o, t with source(o, t) = i of columns[n, row(c, t), o]
#pragma once

#include "core/plan/device.h"
#include "core/tensor/padding.h"
#include "core/tensor/window.h"

namespace pyconv {

// No size is zero. The image (batch, channels, inputs) and the columns (batch, channels * taps,
// outputs) are both dense in `order`.
struct PatchProblem {
  bool to_columns;  // im2col, not col2im
  DType dtype;
  Device device;
  Window window;
  int64_t batch, channels;
  Order order;
  bool taps_outermost;  // row(c, t) is t * channels + c, not c * taps + t
  PaddingMode padding_mode;
  double padding_value;  // 0, except on a GPU
};

}  // namespace pyconv
