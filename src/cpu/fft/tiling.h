// How a problem is cut into tiles, and who works on them.
#pragma once

#include "cpu/fft/problem.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA::fft {

// Direct sums take a patch at a time: a vector of results in each of so many rows. If the kernel is
// flat, those rows are a few vectors long. Its taps come in lines, which span a patch's two axes.
inline constexpr int kPatchRows = kVectorRegisters / 4;
struct PatchGrid {
  int64_t pitch, row_taps, line_taps;
};

struct Tiling {
  // Along each axis `count` tiles read `extent` inputs, and make `step` outputs or the rest. A row
  // is whole vectors.
  Sizes count, extent, step, stride;
  int64_t tiles;        // of one image
  int64_t volume;       // of the extents
  int64_t length;       // of the transform
  int64_t pitch;        // between channels
  int64_t taps;         // of one channel
  int64_t reach;        // the offset of the last tap
  int64_t last_result;  // its offset
  int64_t overrun;      // how far past a channel's pitch a patch may reach; it finds zeros there
  PatchGrid patches;

  // Whether kernels span much of a tile, and in each some windows lie nearly all in zero padding.
  bool has_faint_edges;

  int64_t groups_at_once;  // whose kernels are in the scratch
  int64_t slots;           // tiles in the scratch; none if each thread has room for its own
  bool shares_tiles;       // all threads work on one tile at a time

  double transform_cost;  // in nanoseconds
  Estimate estimate;
};

// The cheapest that fits the scratch limit.
Tiling choose_tiling(const Problem&);

}  // namespace pyconv::cpu::PYCONV_ISA::fft
