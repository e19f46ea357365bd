// The inner loops of a norm. Each goes once over a panel: a box of x whose coefficients have been
// laid out, one for each of its rows or columns. With d = x - mean, and g the gradient of the
// activation's input:
//
//   forward    sum d and d^2,    then  y = activation(d gain + bias + residual)
//   backward   sum g and g d,    then  dx = g gain - shift - d tilt
//
// where gain = rstd weight. If sets and channels cross, as in layer norm, a set's sums are of g
// times the weight, and a channel's are of g and g d rstd.
#pragma once

#include "cpu/norm/tiling.h"

namespace pyconv::cpu::PYCONV_ISA::norm {

struct Panel {
  int64_t offset;                 // of its first element
  int64_t planes, rows, columns;  // one plane, unless sets are rows
  int64_t plane_stride, row_stride;
  int64_t last_columns;  // of the last row
  bool is_large;         // whether x as a whole is too large for the cache
  // A slice of channels has a gap after each row, which the offset and the strides leave out.
  int64_t first_row, x_gap, y_gap, dy_gap;
};

// Arrays with an entry for each line.
template <class W>
struct Lines {
  // Along the lines of sets. If those cross the lines of channels, `gain` is just rstd.
  W *mean, *gain, *shift, *tilt;
  W *weight, *bias;
  // Short sums down the columns, on their way to the arrays below.
  W* column_sums[2];
  // The loops add to these. Only crossed channels have sums of their own.
  double* set_sums[2];
  double* channel_sums[2];
};

template <class W>
struct Loops {
  using Loop = void (*)(const NormProblem&, const NormData&, const Panel&, Lines<W>);

  Loop sum_moments, normalize;
  // Each writes g to dresidual, if there is one. If the statistics are frozen, dx needs no sums,
  // and the first writes that too.
  Loop sum_gradients, differentiate;

  static Loops of(const NormProblem&, const Tiling&);
};

}  // namespace pyconv::cpu::PYCONV_ISA::norm
