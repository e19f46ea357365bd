// Filters a tile at a time. A block loads a tile with its halo into shared memory, every pass
// shrinks it in place, and what is left is stored. So memory is read once and written once.
//
// Layout   any strides and types. A row is a tile's innermost axis, or two if that one is a colour.
// Threads  each makes a run of kRun results along a pass's axis, from a window in its registers.
//          A warp's runs lie side by side. Both kRun and the rows' pitch are odd, so no direction
//          has bank conflicts.
// Limits   a window must fit in shared memory; and in place, whole lines. No scratch.
// Wins     where marching cannot run: on signals, colours, very long windows, and integer passes.
#pragma once

#include "cuda/filter/host_weights.h"
#include "cuda/filter/tile_grid.h"

namespace pyconv::cuda::filter::tiled {

inline constexpr int kThreads = 256, kRun = 15;
// Shared memory holds a line of weights in chunks of kRun, each padded so that it loads in packs.
inline constexpr int kChunk = kRun + 1;

// How many blocks a multiprocessor has the registers for.
PYCONV_INLINE constexpr int resident_blocks(int element_bytes) {
  return element_bytes == 4 ? 4 : 2;
}

// The cells of a tile that are loaded, or stored. Each row is cut into pieces.
struct Extent {
  Divisor<int> size[kTileRank], row_pieces;
  int rows, columns;
  int element_bytes;
  int spacing;  // in bytes, between a row's cells in x or y

  PYCONV_INLINE int pieces() const { return rows * row_pieces; }
};

// What a warp moves at once: cells of one row that are evenly spaced in x or y. A block lists them
// first, which leaves few instructions for each cell.
struct alignas(16) Piece {
  static constexpr int kCellsToALane = 5, kLongest = 32 * kCellsToALane;

  char* start;  // in x or y
  int place;    // in the tile
  int length;   // of the rest of the row; negative if the row lies outside
};

// The indices of a tile's inputs that lie in x.
struct alignas(16) Bounds {
  Range<int> inside[kTileRank], columns;
  bool meets_constant;
};

// A separable filter's pass has one line of taps, along its axis. A dense kernel is one pass, with
// a line for each of its taps on the other axes.
struct Pass {
  int axis, taps, lines;
  float gain;
  int first_weight, line_length;  // in shared memory
  int64_t w_offset;
  // The digits of a run's number, and how far each moves in the tile.
  int runs, digits;
  Divisor<int> counts[kTileRank];
  int steps[kTileRank];
  // A very long box first reduces each kRun inputs to a total. Those are numbered like the runs,
  // and `totals_apart` numbers lead to the next along the axis. Both are 0 in other passes.
  int totals, totals_apart;
};

struct Arguments {
  TileGrid grid;
  FilterData data;
  int column_axes;  // 1 or 2
  int pitch[kTileRank];
  Extent inputs, results;
  Divisor<int> line_counts[kTileRank];  // the digits of a line's number
  int pass_count;
  Pass passes[kMaxFilterAxes];
  // Byte offsets in shared memory, which starts with the tile's Bounds.
  int inputs_at, results_at, weights_at, lines_at, totals_at, tile_at, shared_bytes;
  InlineWeights inline_w;
};

// Whether the pass goes by prefixes and suffixes, and not tap by tap.
PYCONV_INLINE bool is_long_box(const FilterProblem& p, const Pass& pass) {
  return !p.has_w && pass.taps >= kRun;
}

void launch_kernel(const Arguments&, const Context&);

}  // namespace pyconv::cuda::filter::tiled
