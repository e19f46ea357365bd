// The arguments of the two product kernels, and the architectures that have them.
#pragma once

#include "cuda/conv/implicit/lowering.h"
#include "cuda/conv/implicit/patch_matrix.h"

namespace pyconv::cuda::implicit {

// A matrix whose rows are contiguous, measured in 16-byte chunks.
struct DenseMatrix {
  const void* data;
  int row_stride, group_stride;
  int low_parts;  // for Math::kSplit: how far on the low part of each number is
};

// Where the rows and columns of a product go in an image. A row is a pixel of the folded image.
struct Destination {
  void* data;
  int sample_stride, channel_stride, pixel_stride;
  Box<int> size, pixels;  // of the image; and of one of its phases
  int rows;
  Point<int> step, shift;  // pixel q of phase r is at q * step + r - shift
  Folding folding;
  const void* bias;
  bool accumulate;
  bool channels_last;
  bool in_chunks;  // 16 bytes along the innermost axis are always aligned, and all there or none
};

// A pixel's next tap along the width is some neighbour's present one. So a tile can fetch its
// patches once, for a few extra pixels at the end of each line, and use them for several taps.
struct Reuse {
  static constexpr int kMostRows = kTileRows * kStages / 2;  // two fetches fit where three did

  int uses = 1;
  int tap_step = 1, shift = 0;  // from one use to the next, in taps and in pixels
  int rows = kTileRows;         // the most that a tile fetches

  PYCONV_INLINE int extra() const { return (uses - 1) * shift; }
};

// Forward and backward-data.
struct ImageProduct {
  PatchMatrix patches;
  DenseMatrix weights;  // a row for each column of the product
  Reuse reuse;
  Box<int> kernel;
  Destination result;
  Divisor<int> column_tiles, groups;  // digits of the block index, with the phase and the row tile
  Box<int> phases;

  bool needs_repair;
  ConvProblem problem;  // the whole, for repairs
  ConvData data;
};

struct WeightProduct {
  PatchMatrix patches;
  // y, with a row for each pixel if its type is 16-bit, and otherwise for each filter.
  DenseMatrix gradient;
  Divisor<int> sample_chunks;  // a filter's row is cut into runs of this length,
  int sample_stride;           // this far apart
  int filters;
  void* partials;  // (slices, groups, filters, patch), in the wide type
  bool accumulate;
  Divisor<int> column_tiles, row_tiles, groups;  // digits of the block index, with the slice
  int slice_steps;
};

struct Architecture {
  TileWidths widths;
  void (*image_product)(Math, int tile_width, int64_t blocks, const ImageProduct&, const Context&);
  void (*weight_product)(Math, int tile_width, int64_t blocks, const WeightProduct&,
                         const Context&);
};

extern const Architecture kSm80, kSm90;

}  // namespace pyconv::cuda::implicit
