// Depthwise convolution on tensor cores, in channels-last memory. Eight channels of a pixel are one
// row of a matrix just as they lie, so a tap is a product with a diagonal 8 x 8 matrix. Seven
// eighths of that is zeros, and it is still faster than float32 arithmetic.
//
// Layout   a tile is 16 strips of 32 channels, and a strip is a pair of columns by 7 or 8 rows. The
//          strips stand side by side, in bands below each other, and in several samples if images
//          are small. The tile's x is staged in shared memory for one patch of taps at a time.
// Threads  a warp takes eight channels, with a strip in each row of its matrices. A tap's row is
//          then only a choice of registers, so a row of x is loaded once for all that use it.
// Limits   16-bit types, whole packs of channels, and no stride or dilation.
// Wins     from 5 x 5 up.
#pragma once

#include "cuda/conv/epilogue.h"
#include "cuda/conv/margins.h"
#include "cuda/device/index.h"

namespace pyconv::cuda::diagonal {

inline constexpr int kStrips = 16, kSlices = 4;  // a slice is eight channels

// In bytes. A pair of pixels is padded so that eight in a row lie in different banks.
inline constexpr int kPixelSize = 16 * kSlices, kPairSize = 2 * kPixelSize + 16;
// A strip's row of float32 sums, on its way to the epilogue.
inline constexpr int kSumsSize = 2 * kPairSize;

// The columns of a patch of taps: in a filter, and for each of a weight gradient's two sets of
// warps.
inline constexpr int kFilterColumns = 16, kGradientColumns = 4;

// For each column of a weight gradient's patch and each slice: a byte for each row, with a bit for
// each channel whose sum has a NaN as a term.
inline constexpr int kTableSize = 2 * kGradientColumns * kSlices * 8;

struct Pixels {
  void* data;
  int64_t sample;
  int depth, height, width;
};

// Part of an image in shared memory.
struct Staging {
  int rows;
  Divisor<int> columns;
  int row_size, sample_size;  // in bytes
};

struct Arguments {
  Pixels x, y;    // exchanged for backward-data, which is forward with `flipped` taps
  void* weights;  // for the weight gradient, its partial sums: a row for each walker
  InputArguments input;
  EpilogueArguments epilogue;
  bool flipped;
  int batch, channels;
  Point<int> kernel, before;

  Divisor<int> pairs, bands;  // the digits of a strip's index below its sample
  int samples;                // in a tile
  Box<int> tiles;             // the digits of a tile's index below its samples
  Box<int> patches;
  Divisor<int> channel_blocks;  // the lowest digit of a block's index
  int walkers, tile_count;      // in a weight gradient, a block takes every `walkers`th tile

  Staging x_staging, y_staging;
  int second_part;  // the offset in shared memory of the weights, or of y
  int stage_size;   // a weight gradient has two stages of x and y, and then a table (kTableSize)

  Margins margins;
};

using Kernel = void (*)(Arguments);

// For strips of 7 or 8 rows, and patches of 3, 5 or 7.
Kernel kernel_for(DType, Pass, int strip_rows, int patch_rows);

}  // namespace pyconv::cuda::diagonal
