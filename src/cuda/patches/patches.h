// im2col and col2im between strided tensors, for the public operations and for convolution.
#pragma once

#include "core/conv/problem.h"
#include "core/plan/context.h"

namespace pyconv::cuda {

// The element strides of columns, seen as (sample, channel, tap, output position).
struct ColumnStrides {
  int64_t sample, channel, tap, position;
};

struct Patches {
  DType dtype;
  Window window;
  int64_t batch, channels;
  Strides image;
  ColumnStrides columns;
  Padding padding;  // a mode must be shallow (cuda/conv/load.h)
};

void im2col(const Patches&, const void* image, void* columns, const Context&);

// How col2im finishes a convolution, whose epilogue must be plain.
struct ImageEpilogue {
  bool wide_columns;  // they have the wide type of the image
  const void* bias;
  bool accumulate;
};

void col2im(const Patches&, const void* columns, void* image, const ImageEpilogue&, const Context&);

}  // namespace pyconv::cuda
