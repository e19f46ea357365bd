// One pass of pooling over a brick whose pixels are whole vectors of channels.
//
// A pass relates each of its points to a window: a small box of evenly spaced taps. Along each axis
// the points come in runs whose windows have one size, so the pass falls into a few cells, each a
// regular nest of loops with one list of taps. Borders, strides and dilations are then all alike.
// An operation says what happens between a point and its window, up to four vectors at once.
#pragma once

#include <span>
#include <utility>

#include "cpu/pool/pool.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// Indices are computed in lanes as wide as the values'.
template <class W>
using Index = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;

// `length` points from `point` on, whose windows have `taps` taps; the first starts at `first`.
struct Run {
  int32_t point, length, first, taps;
};

// The points of one axis. Without runs, each point's only tap is the pixel of the same position.
struct Runs {
  Run* runs = nullptr;
  int64_t count = 1;
  int64_t tap_step = 1, point_step = 1, window_step = 1;  // in pixels

  void append(int32_t point, int32_t first, int32_t taps) {
    Run* last = runs + count - 1;
    if (count && taps == last->taps && point == last->point + last->length * point_step &&
        first == last->first + last->length * window_step) {
      ++last->length;
    } else {
      runs[count++] = {point, 1, first, taps};
    }
  }
};

// A tap, relative to its window's first.
struct Tap {
  int64_t offset, index;
};

// Where one vector's point and window are, or a step from one to another.
struct Place {
  int64_t point, point_index, window;  // offsets in memory
  int64_t first_index;                 // of the window's first tap
  int64_t row, column;                 // of the point

  PYCONV_INLINE Place plus(int64_t count, const Place& step) const {
    return {point + count * step.point,   point_index + count * step.point_index,
            window + count * step.window, first_index + count * step.first_index,
            row + count * step.row,       column + count * step.column};
  }
};

// What an operation works on.
template <class W>
struct Cell {
  W *points, *windows;
  Index<W>* point_indices;
  const Index<W>* window_indices;
  const Tap *taps, *taps_end;
  W slice_factor;
  const W *row_factors, *column_factors;
};

template <bool kDivide>
struct Sum {
  static constexpr int kBlock = 256;  // longer sums are made of sums this long

  template <class W, int kCount>
  PYCONV_INLINE static void apply(const Cell<W>& cell, const Place (&at)[kCount]) {
    Vector<W> sums[kCount] = {};
    const auto add = [&](const Tap* tap, const Tap* end, Vector<W>* to) {
      for (; tap != end; ++tap) {
        for (int i = 0; i < kCount; ++i) to[i] += load(cell.windows + at[i].window + tap->offset);
      }
    };
    const Tap* tap = cell.taps;
    for (; cell.taps_end - tap > kBlock; tap += kBlock) [[unlikely]] {
      Vector<W> block[kCount] = {};
      add(tap, tap + kBlock, block);
      for (int i = 0; i < kCount; ++i) sums[i] += block[i];
    }
    add(tap, cell.taps_end, sums);
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kDivide) {
        sums[i] /=
            cell.slice_factor * cell.row_factors[at[i].row] * cell.column_factors[at[i].column];
      }
      store(cell.points + at[i].point, sums[i]);
    }
  }
};

// A lane with all its bits set is a NaN, and stays one.
template <class V>
PYCONV_INLINE V larger(V best, V value) {
  const auto is_nan = value != value;
  return V(decltype(is_nan)(value > best ? value : best) | is_nan);
}

// The first pass counts its taps' indices. Later ones find them stored beside the values.
enum class Indices { kNone, kCounted, kStored };

template <Indices kIndices>
struct Max {
  template <class W, int kCount>
  PYCONV_INLINE static void apply(const Cell<W>& cell, const Place (&at)[kCount]) {
    Vector<W> best[kCount];
    Vector<Index<W>> where[kCount] = {};
    for (int i = 0; i < kCount; ++i) {
      best[i] = load(cell.windows + at[i].window);
      if (kIndices == Indices::kStored) where[i] = load(cell.window_indices + at[i].window);
    }
    for (const Tap* tap = cell.taps + 1; tap != cell.taps_end; ++tap) {
      for (int i = 0; i < kCount; ++i) {
        const int64_t offset = at[i].window + tap->offset;
        const Vector<W> value = load(cell.windows + offset);
        const auto here = kIndices == Indices::kStored ? load(cell.window_indices + offset)
                                                       : splat(Index<W>(tap->index));
        where[i] = (value > best[i]) | (value != value) ? here : where[i];
        best[i] = larger(best[i], value);
      }
    }
    for (int i = 0; i < kCount; ++i) {
      store(cell.points + at[i].point, best[i]);
      if (kIndices == Indices::kCounted) where[i] += Index<W>(at[i].first_index);
      if (kIndices != Indices::kNone) store(cell.point_indices + at[i].point_index, where[i]);
    }
  }
};

// Adds each point to the tap that its index names, if it names one.
struct Route {
  template <class W, int kCount>
  PYCONV_INLINE static void apply(const Cell<W>& cell, const Place (&at)[kCount]) {
    Vector<W> values[kCount];
    Vector<Index<W>> where[kCount];
    for (int i = 0; i < kCount; ++i) {
      values[i] = load(cell.points + at[i].point);
      where[i] = load(cell.point_indices + at[i].point_index) - Index<W>(at[i].first_index);
    }
    for (const Tap* next = cell.taps; next != cell.taps_end; ++next) {
      const Tap tap = *next;
      for (int i = 0; i < kCount; ++i) {
        W* sum = cell.windows + at[i].window + tap.offset;
        store(sum, load(sum) + (where[i] == Index<W>(tap.index) ? values[i] : Vector<W>{}));
      }
    }
  }
};

template <class W>
struct Pass {
  View<W> windows, points;
  Extents size;   // in points
  int64_t width;  // in channels
  Runs axes[kMaxAxes];
  Tap* taps;                   // room for a window's
  const W* factors[kMaxAxes];  // of each point's divisor
  View<Index<W>> point_indices;
  const Index<W>* window_indices;  // laid out as `windows`
  int64_t first_index;             // of the first pixel of `windows`
  Extents index_strides;
};

struct Level {
  int64_t count;
  Place step;
};

template <class Operation, class W>
[[gnu::noinline, gnu::flatten]] void run_cell(const Cell<W>& shared, const Place& origin,
                                              const Level& outer, const Level& middle,
                                              const Level& inner) {
  const Cell<W> cell = shared;  // copies that no store can alias
  const auto [count, step] = inner;
  for (int64_t a = 0; a < outer.count; ++a) {
    Place start = origin.plus(a, outer.step);
    for (int64_t b = middle.count; b > 0; --b, start = start.plus(1, middle.step)) {
      Place at = start;
      int64_t left = count;
      for (; left >= 4; left -= 4, at = at.plus(4, step)) {
        Operation::apply(cell, {at, at.plus(1, step), at.plus(2, step), at.plus(3, step)});
      }
      for (; left > 0; --left, at = at.plus(1, step)) Operation::apply(cell, {at});
    }
  }
}

template <class W>
using CellRunner = void (*)(const Cell<W>&, const Place&, const Level&, const Level&, const Level&);

template <class W>
void run_pass(const Pass<W>& pass, CellRunner<W> run) {
  // One pixel along each axis of the points and of the windows, and one step of a run.
  Place to_point[kMaxAxes], to_window[kMaxAxes], along[kMaxAxes];
  Run whole[kMaxAxes];
  std::span<const Run> runs[kMaxAxes];
  for (int a = 0; a < kMaxAxes; ++a) {
    const Runs& axis = pass.axes[a];
    to_point[a] = {pass.points.strides[a], pass.point_indices.strides[a], 0, 0, a == 1, a == 2};
    to_window[a] = {.window = pass.windows.strides[a], .first_index = pass.index_strides[a]};
    along[a] = Place{}.plus(axis.point_step, to_point[a]).plus(axis.window_step, to_window[a]);
    whole[a] = {0, int32_t(pass.size[a]), 0, 1};
    runs[a] = {axis.runs ? axis.runs : &whole[a], size_t(axis.count)};
  }
  const auto enter = [&](const Place& from, int a, const Run& run) {
    return from.plus(run.point, to_point[a]).plus(run.first, to_window[a]);
  };

  Cell<W> cell{pass.points.data, pass.windows.data, pass.point_indices.data, pass.window_indices,
               pass.taps};
  cell.row_factors = pass.factors[1];
  cell.column_factors = pass.factors[2];
  std::array<int32_t, kMaxAxes> listed{-1};
  const auto list_taps = [&](std::array<int32_t, kMaxAxes> counts) {
    if (std::exchange(listed, counts) == counts) return;
    Tap* tap = pass.taps;
    for (int64_t d = 0; d < counts[0]; ++d) {
      for (int64_t h = 0; h < counts[1]; ++h) {
        const Place row = Place{}
                              .plus(d * pass.axes[0].tap_step, to_window[0])
                              .plus(h * pass.axes[1].tap_step, to_window[1]);
        for (int64_t w = 0, x = 0; w < counts[2]; ++w, x += pass.axes[2].tap_step) {
          *tap++ = {row.window + x * to_window[2].window, row.first_index + x};
        }
      }
    }
    cell.taps_end = tap;
  };

  // Wide pixels are often the caller's own memory, which is best crossed a row at a time.
  const Level channels{pass.width / kLanes<W>, {kLanes<W>, kLanes<W>, kLanes<W>}};
  const bool is_wide = channels.count >= 4;
  for (const Run& slices : runs[0]) {
    for (int64_t d = 0; d < slices.length; ++d) {
      const Place slice = enter({.first_index = pass.first_index}, 0, slices).plus(d, along[0]);
      if (pass.factors[0])
        cell.slice_factor = pass.factors[0][slices.point + d * pass.axes[0].point_step];
      for (const Run& rows : runs[1]) {
        const Level down{is_wide && runs[2].size() > 1 ? 1 : rows.length, along[1]};
        for (int64_t h = 0; h < rows.length; h += down.count) {
          const Place row = enter(slice, 1, rows).plus(h, along[1]);
          for (const Run& columns : runs[2]) {
            list_taps({slices.taps, rows.taps, columns.taps});
            const Level across{columns.length, along[2]};
            const Place origin = enter(row, 2, columns);
            if (is_wide) {
              run(cell, origin, down, across, channels);
            } else if (across.count >= 4 || across.count >= down.count) {
              run(cell, origin, down, channels, across);
            } else {
              run(cell, origin, across, channels, down);
            }
          }
        }
      }
    }
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
