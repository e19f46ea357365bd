// The kernels for any card. A block of four warps makes a tile of 128 rows, with mma or in plain
// float32. Its threads gather the patches with cp.async, 16 bytes at a time, so any window will do.
// Turing runs them with the stand-ins of device/ptx_turing.cuh.
//
// Limits   a filter has at most 8192 taps, once each axis is rounded up to a power of two.
#pragma once

#include "cuda/conv/implicit_gemm/destination.h"
#include "cuda/conv/implicit_gemm/sm80/patch_matrix.h"

namespace pyconv::cuda::implicit {

inline constexpr int kTileRows = 128, kThreads = 128, kRowBytes = 128, kMostStages = 3;
inline constexpr int kNarrowestWeightTile = 32, kWidestTile = 64;

// How many blocks with a tile of this width have room in a multiprocessor's registers.
constexpr int resident_blocks(Math math, int width) {
  return width == kWidestTile && math <= Math::k3xTf32 ? 2 : 3;
}

// Room for a tile's results, in either order, and for where they go.
constexpr int epilogue_bytes(Math math, int width) {
  const int size = element_size(math);
  return (kTileRows + 16 / size) * (width + 16 / size) * size + 4096;
}

// One stage of a second operand. 16-bit y comes in panels that are a whole row wide.
constexpr int second_operand_bytes(Math math, int width, bool is_weight_product) {
  return (is_weight_product && element_size(math) == 2 ? kWidestTile : width) * kRowBytes;
}

// A matrix whose rows are contiguous, measured in 16-byte chunks.
struct DenseMatrix {
  const void* data;
  int row_stride, group_stride;
  int low_parts;  // for Math::k3xTf32: how far on the low part of each number is
};

// Adjacent outputs share input columns, so one fetch of patches serves several taps along the
// width. It takes a few extra pixels at the end of each line, and needs three stages.
struct Reuse {
  static constexpr int kMostRows = kTileRows * kMostStages / 2;  // two fetches fit where three did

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
  int stages;
};

struct WeightProduct {
  PatchMatrix patches;
  // y, with a row for each pixel if its type is 16-bit, and otherwise for each filter.
  DenseMatrix gradient;
  Divisor<int> sample_chunks;  // a filter's row is cut into runs of this length,
  int sample_stride;           // this far apart
  int filters;
  void* partials;  // (splits, groups, filters, patch), in the wide type
  bool accumulate;
  Divisor<int> column_tiles, row_tiles, groups;  // digits of the block index, with the split
  int split_steps, stages;
};

struct Architecture {
  int narrowest_tile;  // the others are powers of two
  void (*image_product)(Math, int tile_width, Grid, const ImageProduct&, const Context&);
  void (*weight_product)(Math, int tile_width, Grid, const WeightProduct&, const Context&);
};

extern const Architecture kPortableKernels, kHopperKernels;

}  // namespace pyconv::cuda::implicit
