// The main loops of a filter, on a tile in the cache. A result reads only elements at or after its
// own place, so all of them work in place. Lengths are rounded up to whole vectors.
#pragma once

#include "core/filter/problem.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA::filter {

// A box up to this size is quickest tap by tap.
inline constexpr int64_t kShortBox = 8;

// A kernel as columns of `height` taps, which are `pitch` apart. Only a correlation's are higher
// than 1. Maxima and minima ignore the weights.
template <class W>
struct Taps {
  const int32_t* columns;  // the offset of each one's first tap
  const W* weights;        // [column][tap]
  int64_t count, height = 1, pitch = 0;
  int64_t mean_of = 1;  // how many terms a mean's result has in all
};

// How a long box slides down its axis, a block of rows at a time. The windows of a block of results
// share their middle, which is made from the totals of some blocks of inputs. Each adds a suffix of
// the rows that trail that middle, and a prefix of the block that leads it.
struct Blocks {
  int64_t window, rows;

  int64_t trailing() const { return rows + window % rows; }
  int64_t totals() const { return window / rows - 1; }
};

template <class W, FilterOp kOp>
struct Reduce {
  // Makes `rows` rows, `taps.pitch` apart, of `length` results. `target` may be `source`.
  static void taps(W* target, const W* source, int64_t rows, int64_t length, const Taps<W>& taps);

  // A box of `size` taps, `pitch` apart, down such rows. It takes three operations a result at any
  // size (van Herk, Gil and Werman), and as it subtracts nothing, NaN and rounding stay local.
  static void box_down(W* tile, int64_t rows, int64_t length, int64_t size, int64_t pitch);

  // One block of a sliding box: the first trailing rows become its results. Then the total of the
  // leading rows replaces the oldest in the ring of totals. With no trailing rows it does only
  // that.
  static void box_step(W* trailing, const W* leading, W* totals, int64_t oldest, const Blocks&,
                       int64_t length, int64_t pitch);

  // A box of `size` taps, `step` apart, along one row. A long box of neighbours is made as above,
  // from prefixes and suffixes. For any other, each round makes boxes four times as long from those
  // of the round before. `spare` is as long as the row, and both have a vector's room on each side.
  static void box_along(W* row, int64_t length, int64_t size, int64_t step, W* spare);
};

}  // namespace pyconv::cpu::PYCONV_ISA::filter
