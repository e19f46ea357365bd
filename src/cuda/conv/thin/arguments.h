// Layers with few channels on one side or both, on the ordinary cores.
//
// Layout   any mixture of orders, read and written in place. A warp's lanes are neighbouring
//          pixels, and the cache serves a pixel's other taps.
// Threads  in an image, a thread makes kColumns channels of kParts pixels, from weights in shared
//          memory. In a weight gradient, a warp adds up kColumns filters by kDepth channels of one
//          tap, over a split of the pixels.
// Limits   arrays of under 2^30 elements, and at most 256 terms in an image's sum.
// Wins     where tensor cores would multiply mostly zeros, after a copy that pads each pixel. It
//          leaves out absent terms, so it has nothing to repair beside a NaN.
#pragma once

#include "cuda/conv/epilogue.h"
#include "cuda/conv/taps.h"

namespace pyconv::cuda::thin {

inline constexpr int kThreads = 128, kWarps = kThreads / 32;
inline constexpr int kColumns = 8, kParts = 4, kDepth = 32 / kColumns;
// The channels, or in a weight gradient the pixels, whose loads are in flight together.
inline constexpr int kBatch = 2;
// A warp stages its sums for the epilogue, with rows of this many lanes to spread them over banks.
inline constexpr int kStagedLanes = 33, kStagedSums = kWarps * kColumns * kStagedLanes * kParts;

struct Image {
  void* data;
  Box<int> size;
  int sample, channel, pixel;  // strides

  PYCONV_INLINE int offset(int n, int c, Point<int> at) const {
    return n * sample + c * channel + size.flat(at) * pixel;
  }
};

// The taps of one axis that are terms of a result.
struct Reach {
  TapAxis readers;  // in backward-data
  int stride, before, kernel;
  Divisor<int> source_step;
  int tap_step;
};

// From one part of an image to the next, along the batch or a single spatial axis.
struct PartStep {
  Point<int> pixel;
  int offset;
};

// Forward and backward-data. The result is cut into kParts along one axis, and a thread takes the
// same pixel of each. They are a whole number of strides apart, so they have the same taps.
struct ImageArguments {
  Image source, result;
  const void* weights;
  int by_group, by_column, by_depth, by_tap;  // their strides
  EpilogueArguments epilogue;
  bool backward;
  Reach d, h, w;
  Divisor<int> depth;  // a group's channels in the source
  int columns;         // and in the result
  int patch;           // the weights of a column

  Box<int> part;
  int part_pixels;  // over its samples
  int cut_axis;     // 0 for the batch, and 1 to 3 for the spatial axes
  int cut_length;   // the result's, along it
  Divisor<int> part_length;
  PartStep source_step;
  int result_step;

  Divisor<int> tile_columns;
  Divisor<int> column_tiles, groups;  // the lower digits of a block's index
  int pixel_step;                     // between the pixels that a thread takes in turn
};

struct WeightArguments {
  Image x, y;
  FastWindow<int> window;
  int channels, filters;  // of a group
  int pixels, split_pixels;
  // The digits of a warp's index below its split, from the lowest.
  Divisor<int> channel_tiles, filter_tiles;
  Box<int> kernel;
  Divisor<int> groups;
  int warps;
  void* partials;
  int by_filter, by_channel, by_tap;  // their strides
};

void launch_images(DType, const ImageArguments&, const Context&);
void launch_weights(DType, const WeightArguments&, const Context&);

}  // namespace pyconv::cuda::thin
