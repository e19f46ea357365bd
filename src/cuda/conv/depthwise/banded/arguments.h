// Depthwise convolution on tensor cores, as banded (Toeplitz) products. A row of a filter is a
// matrix with its taps along the diagonals, and rows of the image are multiplied by that. A weight
// gradient is the same correlation, with y for the filter.
//
// Layout   either order. A tile is 32 x 32 results of eight channels. Each step stages up to
//          32 x 32 taps and the pixels that they meet, with a plane for each channel.
// Threads  a warp takes a channel. Its even and its odd rows are two matrices, which meet the same
//          pixels one row of taps apart, so those are loaded once for both.
// Limits   16-bit types, and no stride or dilation.
// Wins     on large filters: at 31 x 31, two thirds of its products are real terms.
#pragma once

#include "cuda/conv/epilogue.h"
#include "cuda/conv/margins.h"

namespace pyconv::cuda::banded {

inline constexpr int kSide = 32, kChannels = 8, kThreads = 32 * kChannels;

// A channel's shared memory, in bytes: the pixels, and then the taps. Each pair of rows of pixels
// is padded, so that eight rows of a matrix lie in different banks. Eight zeros lead each row of
// taps.
inline constexpr int kPixelRowSize = 4 * kSide, kPixelsSize = kSide * (2 * kPixelRowSize + 16);
inline constexpr int kMargin = 8, kTapRowSize = 2 * (kMargin + kSide);
inline constexpr int kPlaneSize = kPixelsSize + (kSide + 2) * kTapRowSize + 16;

// An axis, whose first element is `before` places in.
struct PlaneAxis {
  int length, stride, before;
  PaddedAxis padding;

  // Negative if the place holds no element.
  PYCONV_INLINE int index(int place) const {
    const int i = padding.source(place - before);
    return i < length ? i : -1;
  }
};

struct Planes {
  void* data;
  int64_t sample_stride;
  int channel_stride;
  PlaneAxis d, h, w;
  bool in_packs;  // of eight channels
};

struct Arguments {
  Planes operands[2];  // the image, and the filter
  Planes result;       // for a weight gradient, its partial sums, with a sample for each split
  bool makes_weights;
  EpilogueArguments epilogue;
  Margins margins;
  int channels;

  // The digits of a block's index below the result's sample, and of a step's below the image's.
  Divisor<int> channel_blocks;
  Box<int> tiles, patches;
  int steps, steps_each;
};

using Kernel = void (*)(Arguments);
Kernel kernel_for(DType);

}  // namespace pyconv::cuda::banded
