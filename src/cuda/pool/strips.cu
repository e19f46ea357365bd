// Pooling with the common square windows, forward and backward, in few enough instructions to keep
// up with memory.
//
// Layout   either order. Neighbouring threads take neighbouring columns, or channels. With 3 x 3
//          windows, all but a maximum's gradient move 16 bytes of channels at once if they can.
// Threads  each keeps one column of a strip of rows, works out its offsets once, and visits that
//          place in several planes. It reduces each row once, for all the windows that share it. A
//          tap in padding that repeats no pixel reads the nearest, which its window holds anyway.
// Limits   2/2, 3/2, 3/1 and 5/1 windows on the last two axes, undilated, without indices.
//          pool.cpp says which filled padding they take.
#include "cuda/device/index.h"
#include "cuda/launch.cuh"
#include "cuda/pool/kernels.h"
#include "cuda/pool/padding.h"
#include "cuda/pool/reducers.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 256;

template <class Element, int kPackElements, int kWindow, int kStep>
struct Strip {
  using T = Element;
  using Values = Pack<T, kPackElements>;
  static constexpr int kSize = kPackElements, kTaps = kWindow, kStride = kStep;
  // A strip is kLength windows; or for a gradient kLength cells, each a stride of the padded input.
  static constexpr int kLength = (kSize > 1 ? 4 : 8) / kStride;
  static constexpr int kReaders = ceil_div(kTaps, kStride);  // the windows that reach into a cell
  // Knowing its budget of registers, the compiler spends it on loads in flight.
  static constexpr int kResident = sizeof(Values) <= 4 && kTaps <= 3 ? 4 : 3;
};

// How much more than once a window reads the pixels that a mirror or an edge repeats. Each of the
// three pixels at an end has two bits for each tap.
class ExtraReads {
 public:
  ExtraReads() = default;
  ExtraReads(PaddingMode mode, const Axis& axis) : last_(axis.input - 1) {
    const FilledAxis filled(mode, axis);
    for (int distance = 0; distance < 3 && filled.repeats && !filled.wraps; ++distance) {
      for (int tap = 0; tap < axis.kernel; ++tap) {
        for (int other = 0; other < axis.kernel; ++other) {
          const auto again = [&](int i) {
            return other != tap && filled.source(i - tap + other) == i;
          };
          const auto fits = [&](int i) {
            return i - tap >= -axis.before &&
                   i - tap + axis.kernel <= axis.input + padding_after(axis);
          };
          const int shift = 10 * distance + 2 * tap;
          first_bits_ += (fits(distance) && again(distance)) << shift;
          last_bits_ += (fits(last_ - distance) && again(last_ - distance)) << shift;
        }
      }
    }
  }

  PYCONV_DEVICE unsigned of(int i) const {
    return (first_bits_ >> 10 * min(unsigned(i), 3u) |
            last_bits_ >> 10 * min(unsigned(last_ - i), 3u)) &
           1023;
  }
  PYCONV_DEVICE static int at(unsigned bits, int tap) { return bits >> 2 * tap & 3; }

 private:
  int last_;
  unsigned first_bits_ = 0, last_bits_ = 0;
};

// The columns of the tensor that is read, as offsets within a row. A row is long enough that a
// thread meets only one of its ends, beyond which the column is a linear function of the position.
class Columns {
 public:
  Columns() = default;
  // Unless the axis `repeats`, there are none beyond its ends.
  Columns(const PaddedAxis& axis, bool repeats, int length, int pixel)
      : reach_{repeats ? -length : 0, repeats ? 2 * length : length},
        end_(length * pixel),
        direction_(repeats ? axis.source(-1) - axis.source(-2) : 0),
        before_((axis.source(-1) + direction_) * pixel),
        after_((axis.source(length) - direction_ * length) * pixel) {}

  // Those of the positions that have a column.
  PYCONV_DEVICE Range<int> within(int begin, int end) const {
    return {max(begin, reach_.begin), min(end, reach_.end)};
  }
  // For a thread whose positions start at `first`.
  PYCONV_DEVICE int intercept(int first) const { return first < 0 ? before_ : after_; }
  PYCONV_DEVICE int source(int offset, int intercept) const {
    return unsigned(offset) < unsigned(end_) ? offset : intercept + direction_ * offset;
  }

 private:
  Range<int> reach_;
  int end_, direction_, before_, after_;
};

struct Arguments {
  PoolData data;
  FastWindow<int> window;
  FilledPadding padding;
  Columns columns;
  ExtraReads in_height, in_width;
  int inner, planes;  // as in device/channels.cuh
  int input_plane, output_plane;
  MeanDivisor divisor;
  bool accumulate;
  // Digits of the thread index, from the lowest; the last is a run of `visits` planes.
  Divisor<int> lanes;
  Box<int> places;
  Divisor<int> lane_groups;
  int visits;
  int lead;  // windows from the far end of a circular row that reach its first pixel

  struct Place {
    Point<int> at;
    int element;  // within a pixel
    Range<int> planes;
  };

  PYCONV_DEVICE Place place(int index, int pack_size) const {
    const int lane = lanes.take(index);
    const Point<int> at = places.take(index);
    const int element = (lane_groups.take(index) * lanes + lane) * pack_size;
    return {
        at, element, {index * visits, element < inner ? min(index * visits + visits, planes) : 0}};
  }
};

// A bit for each of the positions first, first + 1, ... that lies on the axis.
template <int kCount>
PYCONV_DEVICE unsigned inside_bits(int first, int length) {
  const auto below = [&](int end) { return (1u << min(max(end - first, 0), kCount)) - 1; };
  return below(length) & ~below(0);
}

// Positions first, first + 1, ... on an axis, clamped into it, times a stride.
template <int kCount>
struct Offsets {
  int at[kCount];
  unsigned inside;  // a bit for each

  PYCONV_DEVICE Offsets(int first, int length, int stride)
      : inside(inside_bits<kCount>(first, length)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = min(max(first + i, 0), length - 1) * stride;
  }
  // If the axis `repeats`, positions outside it count, and read source(position).
  template <class Source>
  PYCONV_DEVICE Offsets(int first, int length, int stride, bool repeats, Source source)
      : Offsets(first, length, stride) {
    if (!repeats || (first >= 0 && first + kCount <= length)) return;
    inside = ~0u;
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = source(first + i) * stride;
  }
  PYCONV_DEVICE bool has(int i) const { return inside >> i & 1; }
};

// Rows of x from `first` on, and rows of dy.
template <int kCount>
PYCONV_DEVICE Offsets<kCount> input_rows(const Arguments& a, int first) {
  return {first, a.window.h.input, a.window.w.input * a.inner, a.padding.h.repeats,
          [&](int i) { return a.padding.h.nearest_source(i); }};
}
template <int kCount>
PYCONV_DEVICE Offsets<kCount> output_rows(const Arguments& a, int first) {
  const int length = a.window.h.output;
  return {first, length, a.window.w.output * a.inner, a.padding.h.wraps,
          [&](int o) { return min(unsigned(wrapped(o, length)), length - 1u); }};
}

// `value`, in a form that seems to vary with the plane. Arithmetic that is rare or cheap starts
// from such numbers, or else the compiler would do it before the loop, and run out of registers.
PYCONV_DEVICE int in_loop(int value, int plane) { return value + (plane >> 31); }

template <class T>
PYCONV_DEVICE T* plane_of(const void* data, int offset) {
  return ptx::offset(static_cast<T*>(const_cast<void*>(data)), offset);
}

// Loads a column's rows, all before any is used. Their offsets are added up as ints: added to a
// pointer, each would be held in two registers.
template <class T, int kSize, int kCount>
PYCONV_DEVICE void load_column(Pack<T, kSize> (&values)[kCount], const void* data, int column,
                               const Offsets<kCount>& rows) {
#pragma unroll
  for (int r = 0; r < kCount; ++r)
    values[r] = Pack<T, kSize>::load(static_cast<const T*>(data) + unsigned(column + rows.at[r]));
}

template <class S, bool kMean>
__global__ void __launch_bounds__(kThreads, S::kResident) pool_strips(const Arguments a) {
  using T = typename S::T;
  using W = Wide<T>;
  using Reducer = std::conditional_t<kMean, Sum<T, S::kSize>, Maximum<T, S::kSize>>;
  constexpr int kRows = (S::kLength - 1) * S::kStride + S::kTaps;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  const auto [o, element, planes] = a.place(blockIdx.x * kThreads + threadIdx.x, S::kSize);
  const int oh = o.h * S::kLength, slice = H.input * X.input * a.inner;
  const auto rows = input_rows<kRows>(a, H.source(oh, 0));
  const int left = X.source(o.w, 0), intercept = a.columns.intercept(left);
  const Range<int> depths = D.taps_inside(o.d), columns = a.columns.within(left, left + S::kTaps);
  const int across = a.divisor.taps(0, D, o.d) * a.divisor.taps(2, X, o.w);
  Scale<W> scales[S::kLength];
#pragma unroll
  for (int i = 0; i < S::kLength; ++i)
    scales[i] = Scale(a.divisor.of<W>(across * a.divisor.taps(1, H, oh + i)));

#pragma unroll 1
  for (int plane = planes.begin; plane < planes.end; ++plane) {
    Reducer reduced[kRows];
#pragma unroll 1
    for (int td = depths.begin; td < depths.end; ++td) {
      const int x = plane * a.input_plane + D.source(o.d, td) * slice + element;
#pragma unroll 1
      for (int i = columns.begin; i < columns.end; ++i) {
        typename S::Values packs[kRows];
        load_column(packs, a.data.x, x + a.columns.source(i * a.inner, intercept), rows);
#pragma unroll
        for (int r = 0; r < kRows; ++r) reduced[r].add(packs[r]);
      }
    }
    T* y = plane_of<T>(
        a.data.y, plane * a.output_plane + a.window.output_index(o.d, oh, o.w) * a.inner + element);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (kMean && !rows.has(r)) reduced[r] = {};
    }
    if (a.padding.has_value) [[unlikely]] {
      const int top = H.source(in_loop(oh, plane), 0), pixels = depths.size() * columns.size();
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int constants = D.kernel * S::kTaps - (unsigned(top + r) < H.input ? pixels : 0);
        if (constants) reduced[r].add_constant(a.padding.value, constants);
      }
    }
#pragma unroll
    for (int i = 0; i < S::kLength; ++i) {
      Reducer window = reduced[i * S::kStride];
#pragma unroll
      for (int t = 1; t < S::kTaps; ++t) window.add(reduced[i * S::kStride + t]);
      typename S::Values result;
      if constexpr (kMean) {
        result = window.mean(scales[i]);
      } else {
        result = window.values;
      }
      if (oh + i < H.output) result.store(ptx::offset(y, i * X.output * a.inner));
    }
  }
}

// Stores a column of a gradient: make(r, values) fills in each row r that has a bit in `rows`.
template <class S, class Make>
PYCONV_DEVICE void store_column(const Arguments& a, typename S::T* dx, unsigned rows,
                                bool accumulate, Make make) {
  using T = typename S::T;
#pragma unroll
  for (int r = 0; r < S::kLength * S::kStride; ++r) {
    auto* target = ptx::offset(dx, r * a.window.w.input * a.inner);
    Wide<T> values[S::kSize];
    make(r, values);
    if (accumulate && rows >> r & 1) {
      const auto old = S::Values::load(target);
#pragma unroll
      for (int j = 0; j < S::kSize; ++j) values[j] += old[j];
    }
    if (rows >> r & 1) S::Values::rounded([&](int j) { return values[j]; }).store(target);
  }
}

// A thread makes one column of dx.
template <class S>
__global__ void __launch_bounds__(kThreads, S::kResident) spread_means(const Arguments a) {
  using T = typename S::T;
  using W = Wide<T>;
  constexpr int kWindows = S::kLength + S::kReaders - 1;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  const auto [i, element, planes] = a.place(blockIdx.x * kThreads + threadIdx.x, S::kSize);
  const int cell = i.h * S::kLength, oh = cell - (S::kReaders - 1),
            slice = H.output * X.output * a.inner;
  const int top = H.source(cell, 0);
  const unsigned targets = inside_bits<S::kLength * S::kStride>(top, H.input);
  const auto rows = output_rows<kWindows>(a, oh);
  const int last = (i.w + X.before) / S::kStride,
            first = (i.w + X.before + S::kStride * S::kTaps - S::kTaps) / S::kStride + 1 - S::kTaps;
  const Range<int> depths = D.outputs_covering(i.d), across = a.columns.within(first, last + 1);
  const int intercept = a.columns.intercept(first);
  const bool has_repeated_row =
      a.padding.h.repeats && !a.padding.h.wraps &&
      !(a.padding.h.is_inner(top) && a.padding.h.is_inner(top + S::kLength * S::kStride - 1));
  const unsigned in_width = a.in_width.of(i.w);

  // If all the strip's windows exist and are whole, its columns take all of the divisor.
  const bool is_whole = (~rows.inside & (1u << kWindows) - 1) == 0 &&
                        a.divisor.taps(1, H, oh) == S::kTaps &&
                        a.divisor.taps(1, H, oh + kWindows - 1) == S::kTaps;

#pragma unroll 1
  for (int plane = planes.begin; plane < planes.end; ++plane) {
    W sums[kWindows][S::kSize] = {};
#pragma unroll 1
    for (int od = depths.begin; od < depths.end; ++od) {
      const int dy = plane * a.output_plane + od * slice + element;
#pragma unroll 1
      for (int ow = across.begin; ow < across.end; ++ow) {
        typename S::Values packs[kWindows];
        load_column(packs, a.data.dy, dy + a.columns.source(ow * a.inner, intercept), rows);
        const int taps =
            a.divisor.taps(0, D, od) * (is_whole ? S::kTaps : 1) * a.divisor.taps(2, X, ow);
        const W scale = reciprocal(a.divisor.of<W>(taps)) *
                        (1 + ExtraReads::at(in_width, i.w + X.before - ow * S::kStride));
#pragma unroll
        for (int k = 0; k < kWindows * S::kSize; ++k)
          sums[k / S::kSize][k % S::kSize] += packs[k / S::kSize][k % S::kSize] * scale;
      }
    }
    if (!is_whole) {
#pragma unroll
      for (int r = 0; r < kWindows; ++r) {
        const int taps = a.divisor.taps(1, H, in_loop(oh, plane) + r);
        const W scale = reciprocal<W>(a.divisor.is_overridden() ? 1 : max(taps, 1));
#pragma unroll
        for (W& sum : sums[r]) sum = (rows.has(r) ? sum : 0) * scale;
      }
    }
    T* dx = plane_of<T>(
        a.data.dx, plane * a.input_plane + a.window.input_index(i.d, top, i.w) * a.inner + element);
    // Calls visit(the sums of a window that covers row r, its tap there).
    const auto for_each_window = [&](int r, auto visit) {
#pragma unroll
      for (int back = 0; back * S::kStride + r % S::kStride < S::kTaps; ++back)
        visit(sums[r / S::kStride + S::kReaders - 1 - back], back * S::kStride + r % S::kStride);
    };
    const auto once = [&](int r, W(&values)[S::kSize]) {
      for_each_window(r, [&](const W* sum, int tap) {
#pragma unroll
        for (int j = 0; j < S::kSize; ++j)
          values[j] = tap < S::kStride ? sum[j] : values[j] + sum[j];
      });
    };
    if (!a.accumulate && !has_repeated_row) {
      store_column<S>(a, dx, targets, false, once);
      continue;
    }
    store_column<S>(a, dx, targets, a.accumulate, [&](int r, W(&values)[S::kSize]) {
      once(r, values);
      const int row = in_loop(top, plane) + r;
      if (a.padding.h.is_inner(row)) return;
      const unsigned extra = a.in_height.of(row);
      for_each_window(r, [&](const W* sum, int tap) {
        const W times = ExtraReads::at(extra, tap);
#pragma unroll
        for (int j = 0; j < S::kSize; ++j) values[j] += times > 0 ? times * sum[j] : 0;
      });
    });
  }
}

// Windows that overlap. A maximum is the best of its rows' maxima, so its gradient goes first to a
// row, within the thread, and then along the row, through shared memory. The first threads of a
// block only repeat the last of the block before, for their neighbours' sake.
template <class S>
__global__ void __launch_bounds__(kThreads, sizeof(typename S::T) == 8 ? 2 : 3)
    route_overlapping_maxima(const Arguments a) {
  using T = typename S::T;
  using W = Wide<T>;
  constexpr int kBack = S::kReaders - 1, kWindows = S::kLength + kBack,
                kOwn = S::kLength * S::kStride;
  constexpr int kRows = (kWindows - 1) * S::kStride + S::kTaps, kFirstOwn = kBack * S::kStride;
  // Whether the registers can hold dy and its offsets beside all the loads of a column of x.
  constexpr bool kHasRoom = S::kStride > 1;
  struct alignas(2 * sizeof(W)) Share {
    W gradient;
    int column;
  };
  __shared__ Share shares[kOwn][kThreads];

  const auto &H = a.window.h, &X = a.window.w;
  const int repeated = kBack * a.lanes,
            index = blockIdx.x * (kThreads - repeated) + threadIdx.x - repeated;
  const auto [o, element, planes] = a.place(max(index, 0), 1);
  const int oh = o.h * S::kLength - kBack, ow = o.w - a.lead, top = H.source(oh, 0),
            left = X.source(ow, 0);
  const auto rows = input_rows<kRows>(a, top);
  const Range<int> taps = a.columns.within(left, left + S::kTaps);
  const int intercept = a.columns.intercept(left);
  const bool meets_value =
      a.padding.has_value && (taps.size() < S::kTaps || top < 0 || top + kRows > H.input);
  const Offsets<S::kStride> columns(left, X.input, a.inner);
  const unsigned targets = inside_bits<kOwn>(top + kFirstOwn, H.input);

#pragma unroll 1
  for (int visit = 0; visit < a.visits; ++visit) {
    const int plane = planes.begin + visit;
    const int input = plane * a.input_plane + a.window.input_index(o.d, 0, 0) * a.inner + element;
    Share own[kOwn] = {};
    if (plane < planes.end && (ow < X.output || a.padding.w.wraps)) {
      typename S::Values gradients[kWindows];
      unsigned counted;  // a bit for each window
      const auto load_gradients = [&] {
        const auto outputs = output_rows<kWindows>(a, kHasRoom ? oh : in_loop(oh, plane));
        const int column = a.window.output_index(o.d, 0, wrapped(ow, X.output)) * a.inner;
        load_column(gradients, a.data.dy, plane * a.output_plane + column + element, outputs);
        counted = outputs.inside;
      };
      if (kHasRoom) load_gradients();
      Winner<W> best[kRows];
#pragma unroll
      for (auto& row : best) row = {-INFINITY, a.columns.source(taps.begin * a.inner, intercept)};
#pragma unroll 1
      for (int i = taps.begin; i < taps.end; ++i) {
        const int column = a.columns.source(i * a.inner, intercept);
        typename S::Values values[kRows];
        load_column(values, a.data.x, input + column, rows);
#pragma unroll
        for (int r = 0; r < kRows; ++r) best[r].meet(values[r][0], column);
      }
      const auto winner_from = [&](int first) {
        Winner<W> winner{best[first].value, rows.at[first]};
#pragma unroll
        for (int r = first + 1; r < first + S::kTaps; ++r) winner.meet(best[r].value, rows.at[r]);
        return winner;
      };
      // The constant takes the gradient if it is larger, or equal and at an earlier tap.
      unsigned taken = 0;
      if (meets_value) [[unlikely]] {
        const int column = in_loop(left, plane);
#pragma unroll
        for (int i = 0; i < kWindows; ++i) {
          const int first = i * S::kStride, row = in_loop(top, plane) + first;
          const Winner<W> winner = winner_from(first);
          const bool is_right = column + S::kTaps > X.input, is_below = row + S::kTaps > H.input;
          const bool is_earlier =
              (row < 0) | (column < 0) | (is_right & (winner.place != rows.at[first]));
          const W value = a.padding.value;
          if (is_earlier ? value >= winner.value : (is_right | is_below) & (value > winner.value))
            taken |= 1 << i;
        }
      }
      if (!kHasRoom) load_gradients();
#pragma unroll
      for (int i = 0; i < kWindows; ++i) {
        const int first = i * S::kStride;
        const Winner<W> winner = winner_from(first);
        const W gradient = (counted & ~taken) >> i & 1 ? gradients[i][0] : 0;
#pragma unroll
        for (int r = 0; r < kOwn; ++r) {
          const int row = kFirstOwn + r;
          if (row >= first && row < first + S::kTaps && winner.place == rows.at[row])
            own[r].gradient += gradient;
        }
      }
#pragma unroll
      for (int r = 0; r < kOwn; ++r) own[r].column = best[kFirstOwn + r].place;
    }

    if (visit > 0) __syncthreads();
#pragma unroll
    for (int r = 0; r < kOwn; ++r) shares[r][threadIdx.x] = own[r];
    __syncthreads();
    if (plane >= planes.end || int(threadIdx.x) < repeated) continue;
#pragma unroll
    for (int t = 0; t < S::kStride; ++t) {
      if (!columns.has(t)) continue;
      T* const dx =
          plane_of<T>(a.data.dx, input + (top + kFirstOwn) * X.input * a.inner + columns.at[t]);
      const auto make = [&](int r, W(&values)[1]) {
        W& sum = values[0] = own[r].column == columns.at[t] ? own[r].gradient : 0;
#pragma unroll
        for (int back = 1; back * S::kStride + t < S::kTaps; ++back) {
          const Share share = shares[r][threadIdx.x - back * a.lanes];
          if (share.column == (back <= in_loop(o.w, plane) ? columns.at[t] : INT_MIN))
            sum += share.gradient;
        }
      };
      a.accumulate ? store_column<S>(a, dx, targets, true, make)
                   : store_column<S>(a, dx, targets, false, make);
    }
  }
}

// The cells, of a stride each, that the padded input is cut into.
int64_t cells(const Axis& axis) { return ceil_div(axis.before + axis.input, axis.stride); }

template <class S>
void run(const PoolProblem& p, const PoolData& data, const Context& context) {
  const auto& [d, h, w] = p.window.axes;
  const bool channels_last = p.order == Order::kChannelsLast;
  const int inner = channels_last ? p.channels : 1, packs = inner / S::kSize;
  Arguments a{.data = data,
              .window = p.window,
              .padding = p,
              .in_height = {p.padding_mode, h},
              .in_width = {p.padding_mode, w},
              .inner = inner,
              .planes = int(p.batch * p.channels / inner),
              .input_plane = int(p.window.inputs() * inner),
              .output_plane = int(p.window.outputs() * inner),
              .divisor = p,
              .accumulate = p.accumulate,

              .lanes = packs,
              .places = {d.output, ceil_div(h.output, S::kLength), w.output}};
  a.columns = {a.padding.w, a.padding.w.repeats, int(w.input), inner};
  void (*kernel)(Arguments) = p.op == PoolOp::kMax ? pool_strips<S, false> : pool_strips<S, true>;
  int repeated = 0;
  if (p.op == PoolOp::kAverageBackward) {
    a.places = {d.input, ceil_div(cells(h), S::kLength), w.input};
    a.columns = {{PaddingMode::kCircular, int(w.output)}, a.padding.w.wraps, int(w.output), inner};
    kernel = spread_means<S>;
  } else if constexpr (S::kSize == 1 && S::kReaders > 1) {
    if (p.op == PoolOp::kMaxBackward) {
      a.lead = a.padding.w.wraps ? (S::kTaps - 1 - w.before) / S::kStride : 0;
      a.places = {cells(d), ceil_div(cells(h), S::kLength), a.lead + cells(w)};
      a.lanes = ceil_div(packs, ceil_div(packs, S::kReaders == 2 ? 32 : 16));
      repeated = (S::kReaders - 1) * a.lanes;
      kernel = route_overlapping_maxima<S>;
    }
  }
  a.lane_groups = ceil_div(packs, a.lanes);

  // As many visits as leave enough threads to even out the end of the launch.
  const int64_t per_plane = int64_t{a.lanes} * a.places.volume() * a.lane_groups;
  const int64_t enough = (data.dx ? 8192 : 4096) * p.device.multiprocessors;
  a.visits = ceil_div(
      a.planes, ceil_div(a.planes, std::clamp<int64_t>(per_plane * a.planes / enough, 1, 16)));
  const int64_t threads = per_plane * ceil_div(a.planes, a.visits);
  launch(kernel, {ceil_div(threads, kThreads - repeated), kThreads}, context, a);
}

template <class T, int kTaps, int kStride>
void run_window(const PoolProblem& p, const PoolData& data, const Context& context) {
  if constexpr (kTaps == 3) {
    if (has_whole_packs(p) && p.op != PoolOp::kMaxBackward)
      return run<Strip<T, kPackSize<T>, kTaps, kStride>>(p, data, context);
  }
  run<Strip<T, 1, kTaps, kStride>>(p, data, context);
}

bool has_window(const PoolProblem& p, int taps, int stride) {
  const auto& [d, h, w] = p.window.axes;
  return h.kernel == taps && w.kernel == taps && h.stride == stride && w.stride == stride;
}

}  // namespace

const char* strips_refusal(const PoolProblem& p) {
  if (!has_window(p, 2, 2) && !has_window(p, 3, 2) && !has_window(p, 3, 1) &&
      !has_window(p, 5, 1)) {
    return "it takes only square windows of size/stride 2/2, 3/2, 3/1 and 5/1";
  }
  if (p.op != PoolOp::kMaxBackward) return nullptr;
  const auto& [d, h, w] = p.window.axes;
  if (w.kernel == w.stride || !d.is_identity()) {
    return "a maximum's gradient needs windows that overlap, with no depth";
  }
  // Strips are at least four cells long, and fewer than half the lanes idle.
  const double threads =
      2.0 * p.batch * p.channels * d.input * ceil_div(cells(h), 4) * (cells(w) + 4);
  return threads < kIntLimit ? nullptr : "its thread indices are 32-bit";
}

void pool_in_strips(const PoolProblem& p, const PoolData& data, const Context& context) {
  with_float_type(p.dtype, [&]<class T>() {
    (has_window(p, 2, 2)   ? run_window<T, 2, 2>
     : has_window(p, 3, 2) ? run_window<T, 3, 2>
     : has_window(p, 3, 1) ? run_window<T, 3, 1>
                           : run_window<T, 5, 1>)(p, data, context);
  });
}

}  // namespace pyconv::cuda
