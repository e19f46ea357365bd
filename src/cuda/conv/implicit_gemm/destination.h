// Where the result of a forward or backward-data product goes.
#pragma once

#include "cuda/conv/epilogue.h"
#include "cuda/conv/implicit_gemm/image_terms.h"
#include "cuda/conv/implicit_gemm/lowering.h"
#include "cuda/conv/margins.h"

namespace pyconv::cuda::implicit {

// For the moments of the result (core/norm/moments.h). A part is one phase of a sample's tile.
struct MomentArguments {
  void* data;  // or null
  int samples, channels;
  Divisor<int> sample_rows;  // all of them, if there is one sample
  int sample_tiles;          // the most that one meets
  int tile_slots;            // the moments in all of a tile's parts, for every sample
  Box<int> phases;           // that the tiles differ in
};

// A row of the product is a pixel of the result after space-to-depth, and a column a channel.
struct Destination {
  void* data;
  int sample_stride, channel_stride, pixel_stride;
  Box<int> size;
  Box<int> pixels;  // of one phase
  Box<int> grid;    // the digits of a row: the same, perhaps with longer lines
  int rows;
  Point<int> step, shift;  // pixel q of phase r is at q * step + r - shift
  SpaceToDepth depth_map;
  EpilogueArguments epilogue;
  bool channels_last;
  bool in_chunks;  // 16 bytes along the innermost axis are always aligned, and all there or none
  Hazard hazard;
  bool has_margins;  // then `data` is x, but the strides and sizes above are the padded image's

  Margins margins;
  ImageTerms terms;
  MomentArguments moments;
};

}  // namespace pyconv::cuda::implicit
