// How a norm is cut into work for threads. It depends on the problem and the scratch alone.
//
// In either memory order, x is planes of rows of contiguous columns. A line is a row or a column:
//
//                         plane    row      column   a set has   a channel has
//   channels-first        sample   channel  pixel    rows        a row
//     layer and RMS       sample   channel  pixel    a column    a row
//   channels-last         sample   pixel    channel  columns     a column
//     layer and RMS       all      pixel    channel  a row       a column
//
// A block is some whole sets. One thread sums it and then maps it, while it is still in the cache.
// Blocks that are few or large are each cut into splits instead. All threads then sum the splits of
// a wave of blocks, which fits the shared cache if it can, and then map them.
#pragma once

#include "core/norm/problem.h"

namespace pyconv::cpu::PYCONV_ISA::norm {

using Span = Range<int64_t>;

struct Box {
  Span planes, rows, columns;
  Span sets;  // that it has a part of
};

struct Tiling {
  Tiling(const NormProblem&, size_t scratch_limit);

  // The sets lie in one plane, or else each spans all the planes.
  Box box_of(Span sets) const;
  Box block(int64_t index) const;
  Box split(Box block, int64_t index) const;

  // The scratch holds doubles: two for each channel in each set of totals, and then for each set of
  // a wave, two for each split and kCoefficients more.
  static constexpr int64_t kCoefficients = 4;
  int64_t totals_size() const { return totals * 2 * channels; }
  int64_t wave_sets() const { return splits > 1 ? wave_blocks * block_sets : 0; }
  size_t scratch_size() const {
    return sizeof(double) * (totals_size() + wave_sets() * (2 * splits + kCoefficients));
  }

  int64_t planes, rows, columns, channels;
  bool sets_are_rows, channels_are_rows;
  bool sets_span_planes;
  int64_t set_lines;        // in one set
  int64_t plane_sets;       // in one plane
  int64_t set_size, bytes;  // the latter of all x

  // The most lines that have their coefficients laid out at one time, and the most sets in a block.
  // The tile holds 16 arrays of that length, far enough apart to fall in different cache sets.
  static constexpr int64_t kLinesApart = 80;
  int64_t max_lines;

  int64_t block_sets, plane_blocks, blocks;
  int64_t wave_blocks = 0, splits = 1;
  // Where a parameter's gradient has terms from several sets, the work is dealt into this many
  // tasks, each with its own totals. Otherwise 0.
  int64_t totals = 0;
};

}  // namespace pyconv::cpu::PYCONV_ISA::norm
