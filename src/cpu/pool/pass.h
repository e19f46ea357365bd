// One pass of pooling over a brick whose pixels are whole vectors of channels.
//
// A pass relates each of its points to a window: a small box of evenly spaced taps. Tables say
// where each box starts and how many taps it has, so borders, strides and dilations are all alike.
// An operation says what happens between the two, and takes up to four vectors at once.
#pragma once

#include <utility>

#include "cpu/pool/pool.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// Indices are computed in lanes as wide as the values'.
template <class W>
using Index = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;

// The window of one point, along one axis.
struct Reach {
  int32_t first, count;
  int32_t run;  // how many points from here on have evenly spaced windows of that count
};

// A table of reaches. Without entries, each point's only tap is the pixel of the same position.
struct Reaches {
  Reach* entries = nullptr;
  int64_t tap_step = 1;
  int64_t point_step = 1, window_step = 1;  // within a run

  PYCONV_INLINE Reach operator[](int64_t i) const {
    return entries ? entries[i] : Reach{int32_t(i), 1, 1};
  }

  // Leaves a run's length with its first point, and 0 with the others.
  void find_runs(int64_t size) {
    for (int64_t i = size - 1; i >= 0; --i) {
      Reach& own = entries[i];
      own.run = 1;
      if (i + point_step >= size) continue;
      Reach& next = entries[i + point_step];
      if (next.count == own.count && next.first == own.first + window_step) {
        own.run += std::exchange(next.run, 0);
      }
    }
  }
};

template <class W>
struct Pass {
  View<W> windows, points;
  Extents size;   // in points
  int64_t width;  // in channels
  Reaches reaches[kMaxAxes];
  const W* factors[kMaxAxes];  // of each point's divisor
  View<Index<W>> point_indices;
  const Index<W>* window_indices;  // laid out as `windows`; if null, indices are counted...
  int64_t first_index;             // ...from that of the first pixel of `windows`,
  Extents index_strides;           // with these strides
};

// A pointer, or a number, that moves from one item of a row to the next.
template <class P>
struct Cursor {
  P at;
  int64_t step;
  PYCONV_INLINE P operator[](int64_t item) const { return at + item * step; }
};

// A row of vectors whose windows have one shape: the channels of a point, or a run of points.
template <class W>
struct Items {
  Cursor<W*> window, point;
  Cursor<Index<W>*> point_index;
  Cursor<const Index<W>*> window_index;
  Cursor<int64_t> first_index;
  Cursor<const W*> factor;
  W outer_factor;
  int counts[kMaxAxes];
  Extents tap_strides, index_steps;

  // Calls visit(offset in memory, offset in index) for each tap in order, from tap `skip` on.
  template <class Visit>
  PYCONV_INLINE void for_each_tap(int skip, Visit visit) const {
    for (int d = 0; d < counts[0]; ++d) {
      for (int h = 0; h < counts[1]; ++h, skip = 0) {
        for (int w = skip; w < counts[2]; ++w) {
          visit(d * tap_strides[0] + h * tap_strides[1] + w * tap_strides[2],
                Index<W>(d * index_steps[0] + h * index_steps[1] + w * index_steps[2]));
        }
      }
    }
  }
};

template <bool kDivide>
struct Sum {
  static constexpr int kBlock = 256;  // longer sums are made of sums this long

  template <int kCount, class W>
  PYCONV_INLINE static void apply(const Items<W>& items, int64_t first) {
    Vector<W> sums[kCount] = {}, totals[kCount] = {};
    int room = kBlock;
    items.for_each_tap(0, [&](int64_t tap, Index<W>) {
      for (int i = 0; i < kCount; ++i) sums[i] += load(items.window[first + i] + tap);
      if (--room) [[likely]]
        return;
      for (int i = 0; i < kCount; ++i) totals[i] += std::exchange(sums[i], Vector<W>{});
      room = kBlock;
    });
    for (int i = 0; i < kCount; ++i) {
      const Vector<W> total = totals[i] + sums[i];
      store(items.point[first + i],
            kDivide ? total / (items.outer_factor * *items.factor[first + i]) : total);
    }
  }
};

// A lane with all its bits set is a NaN, and stays one.
template <class V>
PYCONV_INLINE V larger(V best, V value) {
  const auto is_nan = value != value;
  return V(decltype(is_nan)(value > best ? value : best) | is_nan);
}

enum class Indices { kNone, kCounted, kStored };

template <Indices kIndices>
struct Max {
  template <int kCount, class W>
  PYCONV_INLINE static void apply(const Items<W>& items, int64_t first) {
    Vector<W> best[kCount];
    Vector<Index<W>> where[kCount] = {};
    for (int i = 0; i < kCount; ++i) {
      best[i] = load(items.window[first + i]);
      if (kIndices == Indices::kStored) where[i] = load(items.window_index[first + i]);
    }
    items.for_each_tap(1, [&](int64_t tap, Index<W> offset) {
      for (int i = 0; i < kCount; ++i) {
        const Vector<W> value = load(items.window[first + i] + tap);
        const auto here = kIndices == Indices::kStored ? load(items.window_index[first + i] + tap)
                                                       : splat(offset);
        where[i] = (value > best[i]) | (value != value) ? here : where[i];
        best[i] = larger(best[i], value);
      }
    });
    for (int i = 0; i < kCount; ++i) {
      store(items.point[first + i], best[i]);
      if (kIndices == Indices::kCounted) where[i] += Index<W>(items.first_index[first + i]);
      if (kIndices != Indices::kNone) store(items.point_index[first + i], where[i]);
    }
  }
};

// Adds each point to the tap that its index names, if it names one.
struct Route {
  template <int kCount, class W>
  PYCONV_INLINE static void apply(const Items<W>& items, int64_t first) {
    Vector<W> values[kCount];
    Vector<Index<W>> where[kCount];
    for (int i = 0; i < kCount; ++i) {
      values[i] = load(items.point[first + i]);
      where[i] = load(items.point_index[first + i]) - Index<W>(items.first_index[first + i]);
    }
    items.for_each_tap(0, [&](int64_t tap, Index<W> offset) {
      for (int i = 0; i < kCount; ++i) {
        W* sum = items.window[first + i] + tap;
        store(sum, load(sum) + (where[i] == offset ? values[i] : Vector<W>{}));
      }
    });
  }
};

template <class Operation, class W>
[[gnu::noinline, gnu::flatten]] void run_pass(const Pass<W> pass) {
  constexpr int kAtOnce = 4;
  const int64_t vectors = pass.width / kLanes<W>;
  const bool along_channels = vectors >= kAtOnce;
  const Reaches& columns = pass.reaches[2];
  const auto step = [&](int64_t pixels, const Extents& strides) {
    return along_channels ? kLanes<W> : pixels * strides[2];
  };
  Items<W> items;
  items.window.step = items.window_index.step = step(columns.window_step, pass.windows.strides);
  items.point.step = step(columns.point_step, pass.points.strides);
  items.point_index.step = step(columns.point_step, pass.point_indices.strides);
  items.first_index.step = along_channels ? 0 : columns.window_step;
  items.factor.step = along_channels ? 0 : columns.point_step;
  for (int a = 0; a < kMaxAxes; ++a) {
    items.tap_strides[a] = pass.reaches[a].tap_step * pass.windows.strides[a];
    items.index_steps[a] = pass.reaches[a].tap_step * pass.index_strides[a];
  }

  for (int64_t d = 0; d < pass.size[0]; ++d) {
    for (int64_t h = 0; h < pass.size[1]; ++h) {
      const Reach slices = pass.reaches[0][d], rows = pass.reaches[1][h];
      items.counts[0] = slices.count;
      items.counts[1] = rows.count;
      if (std::is_same_v<Operation, Sum<true>>)
        items.outer_factor = pass.factors[0][d] * pass.factors[1][h];
      for (int64_t w = 0; w < pass.size[2];) {
        const Reach taps = columns[w];
        const int64_t count = along_channels ? vectors : columns.entries ? taps.run : pass.size[2];
        const int64_t window = pass.windows.offset({slices.first, rows.first, taps.first});
        items.counts[2] = taps.count;
        items.factor.at = pass.factors[2] + w;
        items.first_index.at = pass.first_index + slices.first * pass.index_strides[0] +
                               rows.first * pass.index_strides[1] + taps.first;
        for (int64_t c = 0; count && c < (along_channels ? 1 : pass.width); c += kLanes<W>) {
          items.window.at = pass.windows.data + window + c;
          items.window_index.at = pass.window_indices + window + c;
          items.point.at = pass.points.at({d, h, w}).data + c;
          items.point_index.at = pass.point_indices.at({d, h, w}).data + c;
          int64_t i = 0;
          for (; i + kAtOnce <= count; i += kAtOnce) Operation::template apply<kAtOnce>(items, i);
          for (; i < count; ++i) Operation::template apply<1>(items, i);
        }
        w += along_channels || (columns.entries && columns.point_step > 1) ? 1 : count;
      }
    }
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
