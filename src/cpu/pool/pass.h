// One pass of pooling over a brick with a channel in each lane.
//
// A pass relates each of its points to a window: a small box of evenly spaced taps. Along each axis
// the points come in runs whose windows have one size, so the pass falls into a few cells, each a
// regular nest of loops with one list of taps. Borders, strides and dilations are then all alike.

#pragma once

#include <cmath>
#include <utility>

#include "cpu/pool/operations.h"
#include "cpu/pool/pool.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {

// `length` points from `point` on, whose windows have `taps` taps; the first starts at `first`.
struct Run {
  int32_t point, length, first, taps;
  // If padding repeats some taps, each one's distance from the first. The run is then one point.
  const int32_t* uneven;
};

// The points of one axis. Without runs, each point's only tap is the pixel of the same position.
struct Runs {
  Run* runs = nullptr;
  int64_t count = 1;
  int64_t tap_step = 1, point_step = 1, window_step = 1;  // in pixels

  void append(int32_t point, int32_t first, int32_t taps) {
    Run* last = runs + count - 1;
    if (count && !last->uneven && taps == last->taps &&
        point == last->point + last->length * point_step &&
        first == last->first + last->length * window_step) {
      ++last->length;
    } else {
      runs[count++] = {point, 1, first, taps};
    }
  }
};

template <class W>
struct Pass {
  BrickView<W> windows, points;
  Extents size;   // in points
  int64_t width;  // in channels; if it is not whole vectors, points and windows must not overlap
  Runs axes[kMaxAxes];
  Tap* taps;  // room for a window's, or for their folds (sliding.h)
  BrickView<Index<W>> point_indices;
  const Index<W>* window_indices;
  const W* divisors;
  bool streaming;
  // The first label, and its strides along the windows or along the points.
  int64_t label;
  Extents window_labels, point_labels;

  Operands<W> operands() const {
    return {points.data, windows.data, point_indices.data, window_indices, divisors, streaming};
  }
  // One pixel along an axis of the points, and of the windows.
  Place to_point(int a) const {
    return {points.strides[a], point_indices.strides[a], 0, point_labels[a]};
  }
  Place to_window(int a) const { return {.window = windows.strides[a], .label = window_labels[a]}; }
};

struct Level {
  int64_t count;
  Place step;
};

template <class W>
struct Cell {
  Operands<W> data;
  AnyTaps taps;
  Place origin;
  std::array<Level, 3> loops;  // outermost first
};

inline constexpr size_t kManyTaps = 512;  // with which one pass can take long

// Runs a cell with kTaps taps, unrolled; or, if that is 0, with any number and four vectors at
// once.
template <class Operation, class W, int kTaps = 0>
[[gnu::noinline, gnu::flatten]] void run_nest(const Cell<W>& cell) {
  // Copies that no store can alias.
  const Operands<W> data = cell.data;
  const auto& [outer, middle, inner] = cell.loops;
  const auto [count, step] = inner;
  std::conditional_t<kTaps, std::array<Tap, kTaps>, AnyTaps> taps;
  if constexpr (kTaps == 0) {
    taps = cell.taps;
  } else {
    for (int t = 0; t < kTaps; ++t) taps[t] = t ? cell.taps[t] : Tap{};
  }

  Vector<W> check{};
  for (int64_t a = 0; a < outer.count; ++a) {
    Place start = cell.origin.plus(a, outer.step);
    for (int64_t b = middle.count; b > 0; --b, start = start.plus(1, middle.step)) {
      Place at = start;
      int64_t left = count;
      for (; kTaps == 0 && left >= 4; left -= 4, at = at.plus(4, step)) {
        if (taps.size() >= kManyTaps && should_stop()) return;
        Operation::apply(data, taps, {at, at.plus(1, step), at.plus(2, step), at.plus(3, step)});
      }
      for (; left > 0; --left, at = at.plus(1, step)) {
        const Vector<W> result = Operation::apply(data, taps, {at});
        if constexpr (kTaps > 1 && Operation::kMayFail) check += result;
      }
    }
  }
  if constexpr (kTaps > 1 && Operation::kMayFail) {
    if (std::isnan(sum_of_lanes(check))) run_nest<Operation>(cell);
  }
}

template <class Operation, class W>
void run_cell(const Cell<W>& cell) {
  static constexpr auto kNests = []<int... kTaps>(std::integer_sequence<int, kTaps...>) {
    return std::array{run_nest<Operation, W, kTaps>...};
  }(std::make_integer_sequence<int, kIsSmallBuild ? 1 : 10>());
  kNests[cell.taps.size() < kNests.size() ? cell.taps.size() : 0](cell);
}

template <class W>
using CellRunner = void (*)(const Cell<W>&);

template <class W>
void run_pass(const Pass<W>& pass, CellRunner<W> run) {
  // One pixel along each axis of the points and of the windows, and one step of a run.
  Place to_point[kMaxAxes], to_window[kMaxAxes], along[kMaxAxes];
  Run whole[kMaxAxes];
  std::span<const Run> runs[kMaxAxes];
  for (int a = 0; a < kMaxAxes; ++a) {
    const Runs& axis = pass.axes[a];
    to_point[a] = pass.to_point(a), to_window[a] = pass.to_window(a);
    along[a] = Place{}.plus(axis.point_step, to_point[a]).plus(axis.window_step, to_window[a]);
    whole[a] = {0, int32_t(pass.size[a]), 0, 1};
    runs[a] = {axis.runs ? axis.runs : &whole[a], size_t(axis.count)};
  }
  const auto enter = [&](const Place& from, int a, const Run& run) {
    return from.plus(run.point, to_point[a]).plus(run.first, to_window[a]);
  };

  Cell<W> cell{pass.operands()};
  std::array<std::pair<int32_t, const int32_t*>, kMaxAxes> listed{{{-1, nullptr}}};
  const auto list_taps = [&](const Run& slices, const Run& rows, const Run& columns) {
    const decltype(listed) wanted{
        {{slices.taps, slices.uneven}, {rows.taps, rows.uneven}, {columns.taps, columns.uneven}}};
    if (std::exchange(listed, wanted) == wanted) return;
    const auto distance = [&](int a, const Run& run, int64_t t) {
      return run.uneven ? run.uneven[t] : t * pass.axes[a].tap_step;
    };
    Tap* tap = pass.taps;
    for (int64_t d = 0; d < slices.taps; ++d) {
      for (int64_t h = 0; h < rows.taps; ++h) {
        const Place row = Place{}
                              .plus(distance(0, slices, d), to_window[0])
                              .plus(distance(1, rows, h), to_window[1]);
        for (int64_t w = 0; w < columns.taps; ++w) {
          const int64_t x = distance(2, columns, w);
          *tap++ = {row.window + x * to_window[2].window, row.label + x};
        }
      }
    }
    cell.taps = {pass.taps, tap};
  };

  const Level channels{pass.width / kLanes<W>, {kLanes<W>, kLanes<W>, kLanes<W>}};

  for (const Run& slices : runs[0]) {
    for (int64_t d = 0; d < slices.length; ++d) {
      const Place slice = enter({.label = pass.label}, 0, slices).plus(d, along[0]);
      for (const Run& rows : runs[1]) {
        for (const Run& columns : runs[2]) {
          list_taps(slices, rows, columns);
          if (cell.taps.size() >= kManyTaps && should_stop()) return;
          cell.origin = enter(enter(slice, 1, rows), 2, columns);
          const Level down{rows.length, along[1]}, across{columns.length, along[2]};
          // Memory order, unless the innermost loop would be short.
          cell.loops = channels.count >= 4 ? std::array{down, across, channels}
                       : across.count >= std::min<int64_t>(4, down.count)
                           ? std::array{channels, down, across}
                           : std::array{channels, across, down};
          run(cell);
          if (pass.width % kLanes<W>) {
            // One more vector, shifted back to end with the pixel.
            const int64_t last = pass.width - kLanes<W>;
            cell.origin = cell.origin.plus(last, {1, 1, 1});
            cell.loops = {Level{1}, down, across};
            run(cell);
          }
        }
      }
    }
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
