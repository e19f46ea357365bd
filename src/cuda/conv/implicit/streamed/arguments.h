// The streamed kernels, for Hopper. One warp of a block has the TMA stream operands through rings
// of shared memory, whole warpgroups multiply them with wgmma, and three more warps rework any
// operand that wgmma cannot read as it landed. A block has its multiprocessor to itself.
//
// The TMA's im2col mode fetches a run of pixels at one tap, and fills in the padding with zeros.
// Each pixel becomes a swizzled row of 32, 64 or 128 bytes of channels. The TMA also rounds to
// TF32.
#pragma once

#include <cuda.h>

#include "cuda/conv/implicit/destination.h"

namespace pyconv::cuda::implicit {

inline constexpr int kSlab = 64;       // the M of wgmma
inline constexpr int kStepBytes = 32;  // its K
inline constexpr int kSharedBytes = 227 << 10, kBarrierBytes = 1024, kMostSlots = 12;

// Equal slots of shared memory that are filled and emptied in turn.
struct Ring {
  int offset, slots, slot_bytes;
};

// The patches of a channels-last image. Tap u of a phase's run reads the image at
// pixel * step + source + u * tap_step, which the TMA is given as offsets from `corner`.
struct Raster {
  CUtensorMap map;
  int axes;
  Box<int> grid;  // the pixels of a sample
  Point<int> step, corner, tap_step;
  Box<int> kernel;
  int channels;  // of a group
  int row_bytes;
};

// A pixel's next tap along the width is some neighbour's present one. So one fetch of pixels, with
// a few extra at the end of each line, can serve every `period`th tap, `shift` rows on for each.
struct LineReuse {
  int fetches;  // for a line of taps
  int period, shift, extra;
};

// Forward and backward-data. A warpgroup makes kSlab columns by a tile of pixels. It multiplies the
// extra pixels too, and throws their results away.
struct ImageStream {
  static constexpr int kOutboxBytes = 13 << 10;  // for each warpgroup

  Raster patches;
  LineReuse reuse;
  int fetched_rows;
  bool by_phases;
  TapAxis phase_taps[kMaxAxes];

  // The weights are (element of a run, run, column, group and part). A run is a tap's channels or,
  // if those are few, a line of taps; the fetched pixels then follow on from one another likewise.
  CUtensorMap weights;
  int run_length, weight_row_bytes;
  Point<int> run_step;  // from tap to tap
  int element_step;     // the same along the width, within a run

  bool together;  // the two warpgroups share a tile's pixels; otherwise they take tiles in turn
  Ring pixel_ring, weight_ring;

  // The digits of a tile's index, with the row tile.
  Divisor<int> column_tiles, groups, phase_count;
  Box<int> phases;
  Divisor<int> row_tiles_per_wave;
  int tiles;
  Destination result;
};

// Backward-weight. A warpgroup makes kSlab elements of the patch by a tile of filters. A step takes
// 128 bytes' worth of pixels, and its patches come in panels: a row of channels at one tap.
struct WeightStream {
  Raster patches;  // whose kernel is only the first tap of each fetch
  LineReuse reuse;
  Divisor<int> uses;  // consecutive slabs read the same panels, at successive taps
  int panel_bytes, fetched_rows;
  CUtensorMap
      gradient;  // (filter, pixel, group) or, channels-first, (pixel, filter, group, sample)
  bool channels_first;
  Divisor<int> run_steps;  // through a sample if channels-first, and otherwise through them all
  Divisor<int> tap_panels;
  int panels, tile_panels;
  Ring ring;

  Divisor<int> column_tiles, row_tiles, groups;  // digits of the block index, with the slice
  int filters, width_taps, steps, slice_steps;
  float* partials;
  bool accumulate;
};

// The sizes that the kernels are built in. A split keeps two sets of accumulators.
inline constexpr int kPixelTiles[] = {256, 192, 128}, kFilterTiles[] = {128, 96, 64, 32};
constexpr bool has_pixel_tile(Math math, int pixels) {
  return math != Math::kSplit || pixels <= 192;
}
constexpr int most_slabs(Math math, int filters) {
  return math != Math::kSplit ? 4 : filters <= 64 ? 3 : 2;
}

void launch_stream(Math, int pixels, int blocks, const ImageStream&, const Context&);
void launch_stream(Math, int filters, int blocks, const WeightStream&, const Context&);

}  // namespace pyconv::cuda::implicit
