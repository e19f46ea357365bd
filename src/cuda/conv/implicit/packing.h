// The passes that bring operands into the forms that the product kernels read, and back.
#pragma once

#include "cuda/conv/implicit/lowering.h"

namespace pyconv::cuda::implicit {

// Some samples of an image, or a slab of one.
struct ImageView {
  const void* data;
  Strides strides;
  int batch;
  Box<int> size;
};

// To (batch, pixels of `size`, groups, folded channels rounded up to a chunk).
void pack_image(DType, const ImageView&, const Folding&, Point<int> shift, Box<int> size,
                int groups, void* packed, const Context&);

// To (channels, `length`) with a channel's pixels of all samples in a row, then zeros. A float is
// rounded to TF32, and for Math::kSplit its low part follows in a second such matrix.
void pack_channels_as_rows(Math, const ImageView&, int channels, int length, void* packed,
                           const Context&);

// To (groups, columns, folded taps, source channels), with floats treated in the same way.
void pack_weights(const ConvProblem&, const Lowering&, const void* weights, void* packed,
                  const Context&);

// Sums the slices of a WeightProduct's partials into the weight gradient.
void finish_weights(const ConvProblem&, const ConvData&, const Lowering&, const void* partials,
                    int slices, const Context&);

}  // namespace pyconv::cuda::implicit
