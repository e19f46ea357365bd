// Pooling with the common square windows, forward and backward, in few enough instructions to keep
// up with memory.
//
// Layout   either order. Neighbouring threads take neighbouring columns, or channels; a forward
// pass
//          or a mean's gradient moves 16 bytes of channels at once where it can.
// Threads  each keeps one column of a strip of rows, works out its offsets once, and visits that
//          place in several planes. It reduces each row once, for all the windows that share it. A
//          tap in the padding reads the nearest pixel, which its window holds anyway.
// Limits   2/2, 3/2, 3/1 and 5/1 windows on the last two axes, undilated, without indices.
#include "cuda/device/index.h"
#include "cuda/launch.cuh"
#include "cuda/pool/kernels.h"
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
};

struct Arguments {
  PoolData data;
  FastWindow<int> window;
  int inner, planes;  // as in device/channels.cuh
  int input_plane, output_plane;
  bool exclude_padding, accumulate;
  double divisor;
  // Digits of the thread index, from the lowest; the last is a run of `visits` planes.
  Divisor<int> lanes;
  Box<int> places;
  Divisor<int> lane_groups;
  int visits;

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
  // What window o of an axis contributes to the divisor.
  PYCONV_DEVICE int counted(const FastAxis<int>& axis, int o) const {
    const int first = axis.source(o, 0);
    if (divisor != 0) return 1;
    return exclude_padding ? min(first + axis.kernel, axis.input) - max(first, 0)
                           : min(axis.kernel, axis.input + axis.after - first);
  }
  template <class W>
  PYCONV_DEVICE W divisor_for(int taps) const {
    return divisor != 0 ? W(divisor) : W(taps);
  }
};

// Positions first, first + 1, ... on an axis, clamped into it, times a stride.
template <int kCount>
struct Offsets {
  int at[kCount];
  Range<int> inside;

  PYCONV_DEVICE Offsets(int first, int length, int stride) : inside{-first, length - first} {
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] = min(max(first + i, 0), length - 1) * stride;
  }
  PYCONV_DEVICE bool has(int i) const { return i >= inside.begin && i < inside.end; }
};

template <class T>
PYCONV_DEVICE T* plane_of(const void* data, int offset) {
  return ptx::offset(static_cast<T*>(const_cast<void*>(data)), offset);
}

template <class S, bool kMean>
__global__ void __launch_bounds__(kThreads) pool_strips(const Arguments a) {
  using T = typename S::T;
  using W = Wide<T>;
  using Reducer = std::conditional_t<kMean, Sum<T, S::kSize>, Maximum<T, S::kSize>>;
  constexpr int kRows = (S::kLength - 1) * S::kStride + S::kTaps;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  const auto [o, element, planes] = a.place(blockIdx.x * kThreads + threadIdx.x, S::kSize);
  const int oh = o.h * S::kLength, slice = H.input * X.input * a.inner;
  const Offsets<kRows> rows(H.source(oh, 0), H.input, X.input * a.inner);
  const Offsets<S::kTaps> columns(X.source(o.w, 0), X.input, a.inner);
  const Range<int> depths = D.taps_inside(o.d);
  W divisors[S::kLength], scales[S::kLength];
#pragma unroll
  for (int i = 0; i < S::kLength; ++i) {
    divisors[i] = a.divisor_for<W>(a.counted(D, o.d) * a.counted(H, oh + i) * a.counted(X, o.w));
    scales[i] = 1 / divisors[i];
  }

#pragma unroll 1
  for (int plane = planes.begin; plane < planes.end; ++plane) {
    Reducer reduced[kRows];
#pragma unroll 1
    for (int td = depths.begin; td < depths.end; ++td) {
      const T* x =
          plane_of<T>(a.data.x, plane * a.input_plane + D.source(o.d, td) * slice + element);
      typename S::Values packs[S::kTaps][kRows];
#pragma unroll
      for (int i = 0; i < S::kTaps * kRows; ++i) {
        const int t = i / kRows, r = i % kRows;
        packs[t][r] = S::Values::load(ptx::offset(ptx::offset(x, columns.at[t]), rows.at[r]));
      }
#pragma unroll
      for (int i = 0; i < S::kTaps * kRows; ++i) {
        if (!kMean || columns.has(i / kRows)) reduced[i % kRows].add(packs[i / kRows][i % kRows]);
      }
    }
    T* y = plane_of<T>(
        a.data.y, plane * a.output_plane + a.window.output_index(o.d, oh, o.w) * a.inner + element);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (kMean && !rows.has(r)) reduced[r] = {};
    }
#pragma unroll
    for (int i = 0; i < S::kLength; ++i) {
      Reducer window = reduced[i * S::kStride];
#pragma unroll
      for (int t = 1; t < S::kTaps; ++t) window.add(reduced[i * S::kStride + t]);
      typename S::Values result;
      if constexpr (kMean) {
        result = window.mean(divisors[i], scales[i]);
      } else {
        result = window.values;
      }
      if (oh + i < H.output) result.store(ptx::offset(y, i * X.output * a.inner));
    }
  }
}

// Stores a column of a gradient: value(r, j) for each row r that exists.
template <class S, class Value>
PYCONV_DEVICE void store_column(const Arguments& a, typename S::T* dx,
                                const Offsets<S::kLength * S::kStride>& rows, Value value) {
  const auto store = [&](auto old) {
#pragma unroll
    for (int r = 0; r < S::kLength * S::kStride; ++r) {
      auto* target = ptx::offset(dx, rows.at[r]);
      if (rows.has(r))
        S::Values::rounded([&](int j) { return old(target, j, value(r, j)); }).store(target);
    }
  };
  if (a.accumulate) {
    store([](auto* target, int j, auto value) { return value + widen(target[j]); });
  } else {
    store([](auto*, int, auto value) { return value; });
  }
}

// A thread makes one column of dx.
template <class S>
__global__ void __launch_bounds__(kThreads) spread_means(const Arguments a) {
  using T = typename S::T;
  using W = Wide<T>;
  constexpr int kWindows = S::kLength + S::kReaders - 1;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  const auto [i, element, planes] = a.place(blockIdx.x * kThreads + threadIdx.x, S::kSize);
  const int cell = i.h * S::kLength, oh = cell - (S::kReaders - 1),
            slice = H.output * X.output * a.inner;
  const Offsets<S::kLength * S::kStride> targets(H.source(cell, 0), H.input, X.input * a.inner);
  const Offsets<kWindows> rows(oh, H.output, X.output * a.inner);
  const Range<int> depths = D.outputs_covering(i.d), across = X.outputs_covering(i.w);
  const Offsets<S::kReaders> columns(across.begin, X.output, a.inner);
  W row_scales[kWindows], column_scales[S::kReaders];
#pragma unroll
  for (int r = 0; r < kWindows; ++r) row_scales[r] = 1 / a.divisor_for<W>(a.counted(H, oh + r));
#pragma unroll
  for (int c = 0; c < S::kReaders; ++c) column_scales[c] = 1 / W(a.counted(X, across.begin + c));

#pragma unroll 1
  for (int plane = planes.begin; plane < planes.end; ++plane) {
    W sums[kWindows][S::kSize] = {};
#pragma unroll 1
    for (int od = depths.begin; od < depths.end; ++od) {
      const T* dy = plane_of<T>(a.data.dy, plane * a.output_plane + od * slice + element);
      typename S::Values packs[S::kReaders][kWindows];
#pragma unroll
      for (int k = 0; k < S::kReaders * kWindows; ++k) {
        const int c = k / kWindows, r = k % kWindows;
        packs[c][r] = S::Values::load(ptx::offset(ptx::offset(dy, columns.at[c]), rows.at[r]));
      }
      const W depth_scale = D.kernel == 1 ? 1 : 1 / W(a.counted(D, od));
#pragma unroll
      for (int k = 0; k < S::kReaders * kWindows * S::kSize; ++k) {
        const int j = k % S::kSize, r = k / S::kSize % kWindows, c = k / S::kSize / kWindows;
        if (c < across.size()) sums[r][j] += packs[c][r][j] * (column_scales[c] * depth_scale);
      }
    }
#pragma unroll
    for (int k = 0; k < kWindows * S::kSize; ++k) {
      W& sum = sums[k / S::kSize][k % S::kSize];
      sum = rows.has(k / S::kSize) ? sum * row_scales[k / S::kSize] : 0;
    }
    T* dx = plane_of<T>(
        a.data.dx, plane * a.input_plane + a.window.input_index(i.d, 0, i.w) * a.inner + element);
    store_column<S>(a, dx, targets, [&](int r, int j) {
      const int own = r / S::kStride + S::kReaders - 1;
      W sum = sums[own][j];
#pragma unroll
      for (int back = 1; back * S::kStride + r % S::kStride < S::kTaps; ++back)
        sum += sums[own - back][j];
      return sum;
    });
  }
}

// The first of equal maxima, or the last NaN.
template <class W>
struct Winner {
  W value;
  int place;

  PYCONV_DEVICE void meet(W other, int other_place) {
    if ((other > value) | (other != value)) value = other, place = other_place;
  }
};

// Windows that tile the input, on the depth too. A thread takes a column of them.
template <class S>
__global__ void __launch_bounds__(kThreads) route_disjoint_maxima(const Arguments a) {
  using T = typename S::T;
  using W = Wide<T>;
  constexpr int kRows = S::kLength * S::kTaps, kArea = S::kTaps * S::kTaps;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  const auto [o, element, planes] = a.place(blockIdx.x * kThreads + threadIdx.x, 1);
  const int oh = o.h * S::kLength, slice = H.input * X.input * a.inner;
  const Offsets<kRows> rows(H.source(oh, 0), H.input, X.input * a.inner);
  const Offsets<S::kTaps> columns(X.source(o.w, 0), X.input, a.inner);
  const Range<int> depths = D.taps_inside(o.d);
  const int windows = o.d < D.output && o.w < X.output ? H.output - oh : 0;

#pragma unroll 1
  for (int plane = planes.begin; plane < planes.end; ++plane) {
    const T* dy =
        plane_of<T>(a.data.dy, plane * a.output_plane +
                                   a.window.output_index(o.d, oh, o.w) * a.inner + element);
    T gradients[S::kLength];
    Winner<W> winners[S::kLength];
#pragma unroll
    for (int i = 0; i < S::kLength; ++i) {
      gradients[i] = i < windows ? *ptx::offset(dy, i * X.output * a.inner) : T{};
      winners[i] = {-INFINITY, depths.begin * slice + rows.at[i * S::kTaps] + columns.at[0]};
    }
    const int first = plane * a.input_plane + D.source(o.d, 0) * slice + element;
#pragma unroll 1
    for (int td = depths.begin; td < depths.end; ++td) {
      const T* x = plane_of<T>(a.data.x, first + td * slice);
      T values[kRows * S::kTaps];
#pragma unroll
      for (int k = 0; k < kRows * S::kTaps; ++k) {
        values[k] = *ptx::offset(ptx::offset(x, columns.at[k % S::kTaps]), rows.at[k / S::kTaps]);
      }
#pragma unroll
      for (int k = 0; k < kRows * S::kTaps; ++k) {
        winners[k / kArea].meet(widen(values[k]),
                                td * slice + columns.at[k % S::kTaps] + rows.at[k / S::kTaps]);
      }
    }
#pragma unroll 1
    for (int td = depths.begin; td < depths.end; ++td) {
#pragma unroll
      for (int t = 0; t < S::kTaps; ++t) {
        if (!columns.has(t)) continue;
        const int column = td * slice + columns.at[t];
        store_column<S>(a, plane_of<T>(a.data.dx, first + column), rows, [&](int r, int) {
          return winners[r / S::kTaps].place - column == rows.at[r] ? widen(gradients[r / S::kTaps])
                                                                    : 0;
        });
      }
    }
  }
}

// Windows that overlap. A maximum is the best of its rows' maxima, so its gradient goes first to a
// row, within the thread, and then along the row, through shared memory. The first threads of a
// block only repeat the last of the block before, for their neighbours' sake.
template <class S>
__global__ void __launch_bounds__(kThreads) route_overlapping_maxima(const Arguments a) {
  using T = typename S::T;
  using W = Wide<T>;
  constexpr int kBack = S::kReaders - 1, kWindows = S::kLength + kBack,
                kOwn = S::kLength * S::kStride;
  constexpr int kRows = (kWindows - 1) * S::kStride + S::kTaps, kFirstOwn = kBack * S::kStride;
  struct alignas(2 * sizeof(W)) Share {
    W gradient;
    int column;
  };
  __shared__ Share shares[kOwn][kThreads];

  const auto &H = a.window.h, &X = a.window.w;
  const int repeated = kBack * a.lanes,
            index = blockIdx.x * (kThreads - repeated) + threadIdx.x - repeated;
  const auto [o, element, planes] = a.place(max(index, 0), 1);
  const int oh = o.h * S::kLength - kBack, top = H.source(oh, 0), left = X.source(o.w, 0);
  const Offsets<kRows> rows(top, H.input, X.input * a.inner);
  const Offsets<S::kTaps> columns(left, X.input, a.inner);
  const Offsets<kWindows> outputs(oh, H.output, X.output * a.inner);
  const Offsets<kOwn> targets(top + kFirstOwn, H.input, X.input * a.inner);

#pragma unroll 1
  for (int visit = 0; visit < a.visits; ++visit) {
    const int plane = planes.begin + visit;
    const int input = plane * a.input_plane + a.window.input_index(o.d, 0, 0) * a.inner + element;
    Share own[kOwn] = {};
    if (plane < planes.end && o.w < X.output) {
      const T* x = plane_of<T>(a.data.x, input);
      const T* dy =
          plane_of<T>(a.data.dy, plane * a.output_plane +
                                     a.window.output_index(o.d, 0, o.w) * a.inner + element);
      T gradients[kWindows];
      Winner<W> best[kRows];
#pragma unroll
      for (int i = 0; i < kWindows; ++i) gradients[i] = *ptx::offset(dy, outputs.at[i]);
#pragma unroll
      for (int k = 0; k < S::kTaps * kRows; ++k) {
        const int t = k / kRows, r = k % kRows;
        const W value = widen(*ptx::offset(ptx::offset(x, columns.at[t]), rows.at[r]));
        if (t == 0) best[r] = {value, columns.at[0]};
        if (t > 0) best[r].meet(value, columns.at[t]);
      }
#pragma unroll
      for (int i = 0; i < kWindows; ++i) {
        const int first = i * S::kStride;
        Winner<W> winner{best[first].value, rows.at[first]};
#pragma unroll
        for (int r = first + 1; r < first + S::kTaps; ++r) winner.meet(best[r].value, rows.at[r]);
        const W gradient = outputs.has(i) ? widen(gradients[i]) : 0;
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
      store_column<S>(a, plane_of<T>(a.data.dx, input + columns.at[t]), targets, [&](int r, int) {
        W sum = own[r].column == columns.at[t] ? own[r].gradient : 0;
#pragma unroll
        for (int back = 1; back * S::kStride + t < S::kTaps; ++back) {
          const Share share = shares[r][threadIdx.x - back * a.lanes];
          if (share.column == columns.at[t] && back <= o.w) sum += share.gradient;
        }
        return sum;
      });
    }
  }
}

// The cells, of a stride each, that the padded input is cut into.
int64_t cells(const Axis& axis) { return ceil_div(axis.before + axis.input, axis.stride); }

template <class S>
bool run(const PoolProblem& p, const PoolData& data, const Context& context) {
  const auto& [d, h, w] = p.window.axes;
  const bool channels_last = p.order == Order::kChannelsLast;
  const int inner = channels_last ? p.channels : 1, packs = inner / S::kSize;
  Arguments a{.data = data,
              .window = p.window,
              .inner = inner,
              .planes = int(p.batch * p.channels / inner),
              .input_plane = int(p.window.inputs() * inner),
              .output_plane = int(p.window.outputs() * inner),
              .exclude_padding = p.exclude_padding,
              .accumulate = p.accumulate,
              .divisor = double(p.divisor),
              .lanes = packs,
              .places = {d.output, ceil_div(h.output, S::kLength), w.output}};
  void (*kernel)(Arguments) = p.op == PoolOp::kMax ? pool_strips<S, false> : pool_strips<S, true>;
  int repeated = 0;
  if (p.op == PoolOp::kAverageBackward) {
    a.places = {d.input, ceil_div(cells(h), S::kLength), w.input};
    kernel = spread_means<S>;
  } else if constexpr (S::kSize == 1) {
    if (p.op == PoolOp::kMaxBackward) {
      a.places = {cells(d), ceil_div(cells(h), S::kLength), cells(w)};
      if constexpr (S::kReaders == 1) {
        if (d.kernel != d.stride) return false;
        kernel = route_disjoint_maxima<S>;
      } else {
        if (!d.is_identity()) return false;
        a.lanes = ceil_div(packs, ceil_div(packs, S::kReaders == 2 ? 32 : 16));
        repeated = (S::kReaders - 1) * a.lanes;
        kernel = route_overlapping_maxima<S>;
      }
    }
  }
  a.lane_groups = ceil_div(packs, a.lanes);

  // As many visits as leave enough threads to even out the end of the launch.
  const int64_t per_plane = int64_t{a.lanes} * a.places.volume() * a.lane_groups;
  const int64_t enough = 8192 * device_info(p.device).multiprocessors;
  a.visits = ceil_div(
      a.planes, ceil_div(a.planes, std::clamp<int64_t>(per_plane * a.planes / enough, 1, 16)));
  const int64_t threads = per_plane * ceil_div(a.planes, a.visits);
  if (threads >= kIntLimit) return false;
  launch(kernel, {ceil_div(threads, kThreads - repeated), kThreads}, context, a);
  return true;
}

template <class T, int kTaps, int kStride>
bool try_window(const PoolProblem& p, const PoolData& data, const Context& context) {
  for (const Axis& axis : {p.window.height(), p.window.width()}) {
    if (axis.kernel != kTaps || axis.stride != kStride) return false;
  }
  const bool packed = has_whole_packs(p, data) && p.op != PoolOp::kMaxBackward;
  return (packed ? run<Strip<T, kPackSize<T>, kTaps, kStride>>
                 : run<Strip<T, 1, kTaps, kStride>>)(p, data, context);
}

}  // namespace

bool try_pool_strips(const PoolProblem& p, const PoolData& data, const Context& context) {
  const auto dilated = [](const Axis& axis) { return axis.dilation > 1; };
  if (data.indices || !fits_int(p) || p.window.depth().kernel > 16 ||
      std::ranges::any_of(p.window.axes, dilated)) {
    return false;
  }
  bool done = false;
  with_float_type(p.dtype, [&]<class T>() {
    done = try_window<T, 2, 2>(p, data, context) || try_window<T, 3, 2>(p, data, context) ||
           try_window<T, 3, 1>(p, data, context) || try_window<T, 5, 1>(p, data, context);
  });
  return done;
}

}  // namespace pyconv::cuda
