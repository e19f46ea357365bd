// Filling an image's padding, or folding its gradient back, in one launch. A back end offers this
// if that is quicker than a copy for each segment of the padding.
#pragma once

#include "core/plan/context.h"
#include "core/tensor/layout.h"
#include "core/tensor/padding.h"

namespace pyconv {

// Both layouts are (batch, channels, depth, height, width), with any strides. They have one real
// type, except that a fold reads the wide one. Element i of `padded` along an axis is position
// origin + i of the padded image.
//
//   fill  padded[i] = image[padded_index(origin + i)], or the constant
//   fold  image[j] = sum of padded[i] over the i that repeat j; 0 if none does
struct PadProblem {
  bool folds;
  bool accumulate;  // a fold adds to the image
  Padding padding;
  Layout image, padded;
  int64_t origin[3];
};

struct PadKernel {
  bool (*takes)(const PadProblem&);
  void (*run)(const PadProblem&, void* image, void* padded, const Context&);
};

}  // namespace pyconv
