// Pooling with windows that overlap much, at a cost that hardly depends on their size.
//
// Layout   either order. Each axis is a stage (core/pool/stages.h), which sees its images as (line,
//          position, element).
// Threads  a block takes a segment of some lines, with its halo, and a thread a chunk of it. A
//          window is the end of one chunk, some whole ones and the start of another. Nothing is
//          ever subtracted, so a NaN or a rounding error stays in its own windows.
// Limits   no dilation, and no stored indices in backward.
// Wins     when an input lies in a few dozen windows, or in a dozen along one axis.
#pragma once

#include "core/pool/stages.h"
#include "cuda/pool/divisor.h"

namespace pyconv::cuda::lines {

inline constexpr int kChunk = 8;
// With these, a block's table fits any card's shared memory.
constexpr int most_threads(size_t element_size) { return element_size == 8 ? 480 : 960; }

struct Arguments : PoolStage {
  FastAxis<int> axis;
  int lines, elements;
  Divisor<int> plane_lines, channels;  // the latter in a pixel
  int pixels;                          // at each position

  // The outermost stage of a mean divides, for all of them.
  FastAxis<int> h, w;
  Divisor<int> outputs_across;
  MeanDivisor divisor;

  int length;  // of a segment's results, as if the stride were 1
  // From the lowest: the digits of a thread's index below its line, and of a block's.
  Divisor<int> lanes, chunks, lane_tiles, segments;
  int block_lines;
  int pitch;  // of the table's rows
};

void launch_stage(DType, const Arguments&, const Context&);

}  // namespace pyconv::cuda::lines
