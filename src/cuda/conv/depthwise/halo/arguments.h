// What the halo kernels (kernels.cu) are told by the search for a tile (tiling.cpp).
#pragma once

#include "cuda/conv/depthwise/padding_terms.h"
#include "cuda/conv/epilogue.h"
#include "cuda/conv/load.h"
#include "cuda/device/index.h"

namespace pyconv::cuda::halo {

inline constexpr int kThreads = 256;
inline constexpr int kStripBytes = 64, kRunSlots = 8;  // a run of taps takes this many elements

// A box of (plane, depth, quad of rows, column), walked with its planes innermost or outermost. A
// quad is 16 bytes of a column in shared memory.
struct Block {
  Divisor<int> inner_planes;
  Box<int> size;
  int count;
  int plane_stride, depth_stride, column_stride;  // in shared memory, in quads

  struct Item {
    int plane;
    Point<int> at;
  };
  PYCONV_INLINE Item item(int index) const {
    const int low = inner_planes.take(index);
    const Point<int> at = size.take(index);
    return {low + index, at};
  }
  PYCONV_INLINE int quad(int plane, int d, int h, int w) const {
    return plane * plane_stride + d * depth_stride + w * column_stride + h;
  }
};

// How many additions a term of a complex sum counts as: two to each part, and the error is in both.
inline constexpr int kComplexAdditions = 3;

struct Planes {
  void* data;
  int64_t sample;
  int channel, position;
  Box<int> size;
};

struct Arguments {
  Planes source, target;  // for the weight gradient, x and y
  void* weights;          // for the weight gradient, its partial sums
  InputArguments input;
  EpilogueArguments epilogue;
  bool flipped, conjugates;
  int channels, planes;
  Box<int> kernel;
  Point<int> before;
  Divisor<int> runs;

  Box<int> tiles;  // of one sample
  Point<int> tile_size;
  Divisor<int> plane_groups;
  Block halo, strips;  // the second counts strips where the first counts quads
  int second_quad;     // where the weights, or the tile of y, start in shared memory

  int filter_quads;  // the room that a plane's weights take

  // Of the weight gradient.
  Block gradient;
  Divisor<int> lanes;
  int tile_count, split_length;

  PaddingTerms padding_terms;

  PYCONV_INLINE Point<int> corner(int& tile) const {
    const Point<int> at = tiles.take(tile);
    return {at.d * tile_size.d, at.h * tile_size.h, at.w * tile_size.w};
  }
};

using Kernel = void (*)(Arguments);

// `run` is 3, 5, 7 or kRunSlots taps.
Kernel kernel_for(DType, Pass, int run);

// For the cost model: how many tiles there are, and the strips and the staged elements of each.
struct TileSizes {
  double count;
  int64_t strips, staged;
};
TileSizes tile_sizes(const ConvProblem&);

}  // namespace pyconv::cuda::halo
