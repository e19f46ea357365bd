// The passes that bring operands into the forms that the product kernels read, and back.
#pragma once

#include "cuda/conv/implicit_gemm/lowering.h"
#include "cuda/conv/split_k.h"

namespace pyconv::cuda::implicit {

// To the product's (groups, columns, taps, channels), with floats as in pack_channels_as_rows.
struct WeightsToPack {
  const ConvProblem& problem;
  const Lowering& lowering;
  const Product& product;
  const void* weights;
  void* packed;
};
void pack_weights(const WeightsToPack&, const Context&);

// To (batch, pixels of `size`, groups, `channels`): the channels after space-to-depth, and then
// zeros. Any weights are packed by the same launch, as one of their own would mostly be latency.
void pack_image(DType, const ImagePiece&, const SpaceToDepth&, Point<int> step, Point<int> shift,
                Box<int> size, int groups, int channels, void* packed, const WeightsToPack*,
                const Context&);

// To (channels, `length`) with a channel's pixels of all samples in a row, then zeros. A float is
// rounded to TF32, and for Math::k3xTf32 its low part follows in a second such matrix.
void pack_channels_as_rows(Math, const ImagePiece&, int channels, int length, void* packed,
                           const Context&);

struct Partials {
  PartialSums sums;  // see WeightOperands
  bool exchanged;    // they are of the convolution from y to x
  bool needs_repair;
};

// Sums the partials of a `lowered` problem into the weight gradient of the `given` one.
void finish_weights(const ConvProblem& lowered, const Lowering&, const Partials&,
                    const ConvProblem& given, const ConvData&, const Context&);

}  // namespace pyconv::cuda::implicit
