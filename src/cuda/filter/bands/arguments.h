// Filters an image a band of rows at a time. A block passes down the columns straight from x, which
// the L2 cache serves, and then along the band in shared memory. So it holds no halo of rows, and a
// window may be of any height.
//
// A box does not read the middle of its windows, but the totals of every kRun rows (box_totals.h).
//
// Layout   any strides. A short last axis, such as colour, may lie inside the rows.
// Threads  down the rows, each makes a run (runs.cuh) in one column after another. Along the rows,
//          each warp has a row of its own.
// Limits   one pass down the rows, and one along them, which a box may lack. A window's width must
//          fit in shared memory. x is float32, float64 or one of the usual integer images. A box's
//          scratch has an eighth as many elements as x and its padding.
// Wins     where a ring or a tile would be mostly halo, and on integer images.
#pragma once

#include "cuda/filter/box_totals.h"
#include "cuda/filter/host_weights.h"
#include "cuda/filter/tile_grid.h"

namespace pyconv::cuda::filter::bands {

inline constexpr int kRun = 16;
inline constexpr int kRunAlong = 17;  // odd, so that a warp's runs have no bank conflicts
inline constexpr int kTotalsThreads = 256;

// Two blocks of so many threads have the registers of a multiprocessor.
PYCONV_INLINE constexpr int most_threads(int element_bytes) { return 2048 / element_bytes; }

struct Pass {
  float gain;
  int weights_at;  // in shared memory
  int64_t w_offset;
};

struct Arguments {
  TileGrid grid;  // whose first axes are the pixels of a row, the rows, and any colours
  FilterData data;
  Pass passes[2];  // by axis
  Divisor<int> colours;
  int x_bytes, y_bytes;
  int x_spacing, y_spacing;  // in bytes, between the elements of a row
  BoxTotals totals;          // of each kRun padded rows
  int threads;
  // Shared memory starts with the index in x of each row that the block reads, and then whether
  // each holds the constant. Each colour of each row of the band has a line of cells, which ends
  // with the totals of its chunks.
  int listed_rows, cells_at, pitch, chunks, shared_bytes;
  Divisor<int> runs;  // along a line
  InlineWeights inline_w;
};

// The first has one block for some columns of each kRun padded rows.
void launch_totals(const Arguments&, const Context&);
void launch_bands(const Arguments&, const Context&);

}  // namespace pyconv::cuda::filter::bands
