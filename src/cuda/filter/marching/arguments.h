// Filters an image a strip at a time, or a volume a column of planes at a time. A block marches
// along the outermost filtered axis, and keeps what later steps need in a ring. So it reads x once,
// but for the halo on the other axes, and nothing but x and y is in global memory.
//
// Each step stages some rows of x, passes along them into a ring of rows, and passes down that
// ring. In a volume, the results then go through a ring of planes. A dense kernel is all in the
// first pass.
//
// Layout   any strides and types, but it is only fast if x's rows are dense.
// Threads  each makes a run of results (runs.cuh) in each pass: first a warp's lie in different
//          rows, and then in different columns. They keep their places from step to step, and the
//          next step's rows arrive during the later passes.
// Limits   the passes go from the innermost axis outwards, so their order must not matter. Up to
//          three axes, or two for a dense kernel, and sums of up to 320 terms. No scratch.
// Wins     wherever it can run, if the image is not narrow.
#pragma once

#include "cuda/filter/host_weights.h"
#include "cuda/filter/tile_grid.h"

namespace pyconv::cuda::filter::marching {

inline constexpr int kThreads = 256, kColumns = 64, kRingPitch = kColumns + 1;
// A warp stages so many rows, and groups of 32 columns, at once.
inline constexpr int kRowsAtOnce = 4, kGroups = 3, kMostStagedColumns = 4 * 32 * kGroups;

// The results that a thread makes at once.
PYCONV_INLINE constexpr int run_of(int element_bytes, bool crosses_planes) {
  return element_bytes == 4 && !crosses_planes ? 16 : 8;
}

// The results of a step, down the rows.
PYCONV_INLINE constexpr int rows_of_a_step(int run) { return kThreads / kColumns * run; }

// How many blocks a multiprocessor has the registers for.
PYCONV_INLINE constexpr int resident_blocks(int run, int element_bytes) {
  return run * element_bytes <= 32 ? 4 : 3;
}

// In the tables of the columns' and the rows' offsets.
inline constexpr int kConstant = INT32_MIN;

// The start of shared memory, with what a block works out once. The table of rows follows it.
struct alignas(16) Header {
  char* y;                   // its first result
  int width, height, steps;  // of the part of its tile that lies in y
  bool has_dense_rows;       // in x
  int columns[kMostStagedColumns];
};

struct Pass {
  int taps;
  int weights_at;  // in shared memory
  float gain;
  bool is_long_box;
  bool has_w;
  int64_t w_offset;
};

struct Arguments {
  TileGrid grid;  // whose first three axes are the columns, the rows and the planes
  FilterData data;
  int run;
  int x_bytes, y_bytes, y_column_bytes, y_row_bytes;
  int64_t y_plane_bytes;
  Pass passes[3];
  int lines, line_length;  // of the first pass's weights
  bool crosses_planes;     // a step moves to the next plane, and not down the rows
  int idle_steps;          // the first so many only fill a ring
  int staged_columns, staged_pitch, staged_rows;
  Divisor<int> passed_rows;  // that each step adds to the ring
  int ring_rows;
  int listed_planes, listed_rows,
      first_listed_row;  // the latter from the start of the first result's window
  // Byte offsets in shared memory.
  int planes_at, staged_at, row_ring_at, plane_ring_at, shared_bytes;
  InlineWeights inline_w;
};

void launch_kernel(const Arguments&, const Context&);

}  // namespace pyconv::cuda::filter::marching
