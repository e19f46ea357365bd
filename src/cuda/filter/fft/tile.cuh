// Between the points of a signal and the elements of x and y.
#pragma once

#include "cuda/filter/access.cuh"
#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

// The real or the imaginary part of a pair.
class Tile {
 public:
  PYCONV_DEVICE Tile(const Arguments& a, int pair, int part)
      : a_(a), index_(2 * (a.first_pair + pair) + part), origin_(a.grid.origin_of(index_)) {}

  PYCONV_DEVICE bool has_point(int position) const {
    return position < a_.volume && index_ < a_.tiles;
  }

  PYCONV_DEVICE Cell input(int position) const {
    Cell cell{origin_.x, !has_point(position)};
    for_each_digit(a_.held, position, [&](int i, int digit) { move_in_x(cell, i, digit); });
    return cell;
  }

  // It is outside if the point's window wraps around the tile.
  PYCONV_DEVICE Cell result(int position) const {
    Cell cell{origin_.y, !has_point(position)};
    for_each_digit(a_.held, position, [&](int i, int digit) {
      cell.is_outside |= digit >= a_.grid.size[i];
      cell.move_in_y(a_.grid.p.axes[i], origin_.begin[i] + digit);
    });
    return cell;
  }

  // What a tap of the point's window reads.
  PYCONV_DEVICE Cell term(int position, int tap) const {
    Cell cell{origin_.x};
    for_each_digit(a_.held, position,
                   [&](int i, int digit) { move_in_x(cell, i, digit + a_.kernel[i].take(tap)); });
    return cell;
  }

  // The point's taps, less some that meet only zero padding: those outside the outermost axis.
  PYCONV_DEVICE Range<int> taps_that_count(int position) const {
    Range<int> taps{0, a_.taps};
    if (!a_.skips_padding && (a_.memory.weights->kinds & kNotFinite)) return taps;
    int inner = 1;
    for_each_digit(a_.held, position, [&](int i, int digit) {
      const FilterAxis& axis = a_.grid.p.axes[i];
      const int64_t first = axis.source(origin_.begin[i] + digit, 0);
      if (inner * axis.kernel == a_.taps && axis.kernel > 1 &&
          Padding{axis.mode, a_.grid.p.padding_value}.is_zeros()) {
        const auto [begin, end] = steps_inside<int64_t>(first, 1, axis.kernel, axis.input);
        taps = {int(begin) * inner, int(end) * inner};
      }
      inner *= axis.kernel;
    });
    return taps;
  }

  // Calls visit(axis, digit) from the innermost axis outwards.
  PYCONV_DEVICE void for_each_digit(const Divisor<int>* bases, int number, auto visit) const {
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      if (i > 0 && i >= a_.grid.tile_rank) break;
      visit(i, bases[i].take(number));
    }
  }

 private:
  PYCONV_DEVICE void move_in_x(Cell& cell, int i, int digit) const {
    const FilterAxis& axis = a_.grid.p.axes[i];
    cell.move_in_x(axis, origin_.begin[i] - axis.before + digit);
  }

  const Arguments& a_;
  int index_;
  Origin origin_;
};

}  // namespace pyconv::cuda::filter::fft
