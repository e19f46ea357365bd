// The matrix product that all three passes are made of.
//
// Here a *tile* is an AMX register. One *step* adds to a tile of 16 x 16 float32 sums the product
// of a left tile, 16 rows of up to 32 bfloat16 terms, and a right tile, in which each row holds two
// consecutive terms of each of 16 columns. Tables of offsets make the product implicit, as they do
// in microkernel.h, but within a tile the rows must be evenly spaced.
#pragma once

#include "cpu/conv/load.h"

namespace pyconv::cpu::PYCONV_ISA::amx {

inline constexpr int64_t kSide = kRowsAtOnce, kMaxDepth = 32;

// A step takes 16 cycles if its tiles are at hand, and about this many with their loads.
inline constexpr double kStepCycles = 24, kCyclesPerNanosecond = 2.5;

// A term is rounded at most 17 times in its own step, and once in each later one. So LongSums may
// count eight steps as a run.
inline int64_t runs_in_steps(int64_t steps) { return ceil_div(steps, 8); }
inline constexpr int64_t kMaxSteps = 256;

using Pair = uint32_t;  // of terms, the first in the low half

// At step k, tile i starts at data[tiles[i] + steps[k]].
template <class T>
struct Factor {
  const T* data;
  Offsets tiles, steps;
  int64_t pitch;
};

// The sums of left tile i and right tile j start at sums[sum_tiles[i] + j * kSide].
struct Product {
  Factor<BFloat16> left;
  Factor<Pair> right;
  int64_t depth;  // the terms of a step, an even number
  float* sums;
  const int32_t* sum_tiles;
  int64_t sum_pitch;
  bool overwrite;  // the old sums count as zero
};

void multiply(const Product&);

// The strides of a kRows stage, counted in rows.
inline Index row_strides(const StagedSource& stage) {
  Index stride = stage.cell_stride();
  for (int64_t& each : stride) each /= stage.cell_stride()[kWidth];
  return stride;
}

// The first rows of the fewest runs of `length` rows that cover a box of cells. Each is a multiple
// of `granule`. The runs also take in some of the halo between the cells.
Offsets cover(const Box& cells, const Index& row_stride, int64_t length, int64_t granule,
              int32_t* memory);
// About how many those are.
double runs_to_cover(const Index& cells, const Index& row_stride, int64_t length);

// 0, step, 2 * step and so on.
inline Offsets multiples(int64_t count, int64_t step, int32_t* memory) {
  return Table(memory, 0).repeat(count, [=](int64_t i) { return i * step; });
}

}  // namespace pyconv::cpu::PYCONV_ISA::amx
