// y[o] = the maximum, or the mean, of x over window o.
//
// Layout   either order, in packs of channels (device/channels.cuh).
// Threads  `pool_windows` gives a window to a thread, or to several lanes if it is wide, and takes
//          any geometry. `pool_strips` gives a thread a column of several windows, whose rows it
//          reduces once and shares; it needs one of a few window heights, and wins on all of them.
#include "cuda/kernels.h"
#include "cuda/pool/window.cuh"

namespace pyconv::cuda {
namespace {

enum class Result { kMean, kMaximum, kMaximumAndIndex };

template <class P>
struct Forward : Pooling<P> {
  Box<typename P::I> places;  // of the threads in a plane
};

template <class P, Result kResult>
__global__ void __launch_bounds__(kPoolThreads) pool_windows(const Forward<P> a) {
  using T = typename P::T;
  using I = typename P::I;
  const int lane = threadIdx.x & (a.lanes - 1), shift = __ffs(a.lanes) - 1;
  I group = I(blockIdx.x) * (kPoolThreads >> shift) + (threadIdx.x >> shift);
  const I pack = a.channels.packs.take(group);
  const Point<I> o = a.places.take(group);
  const bool stores = lane == 0 && group < a.channels.groups;
  group = min(group, a.channels.groups - 1);
  const auto x = a.channels.cursor(static_cast<const T*>(a.data.x), a.inputs, group, pack);
  const auto y = a.channels.cursor(static_cast<T*>(a.data.y), a.outputs, group, pack);
  const I output = a.places.flat(o);

  if constexpr (kResult == Result::kMean) {
    BlockedSums<T, P::kSize> sum;
    a.scan(x, o, lane, sum);
    sum.flush();
    a.combine_lanes(sum);
    if (stores) y.store(output, sum.mean(a.divisor(o)));
  } else if constexpr (kResult == Result::kMaximum) {
    Maximum<T, P::kSize> maximum;
    a.scan(x, o, lane, maximum);
    a.combine_lanes(maximum);
    if (stores) y.store(output, maximum.values);
  } else {
    ArgMax<T, P::kSize, I> best(first_pixel(a.window, o));
    a.scan(x, o, lane, best);
    a.combine_lanes(best);
    if (!stores) return;
    y.store(output, Pack<T, P::kSize>::rounded([&](int j) { return best.values[j]; }));
    a.channels.cursor(a.data.indices, a.outputs, group, pack)
        .store(output, Pack<int64_t, P::kSize>::of([&](int j) { return best.pixels[j]; }));
  }
}

// Channels-first strips are long, not wide: their rows already keep enough loads in flight.
template <class P>
struct StripPacking : P {
  static constexpr int kSize = P::kContiguous ? P::kSize : sizeof(typename P::T) == 2 ? 2 : 1;
};

template <class P, int kStride>
constexpr int kStripLength = (P::kContiguous ? 4 : 8) / kStride;

template <class P, bool kMean, int kHeight, int kStride>
__global__ void __launch_bounds__(kPoolThreads) pool_strips(const Forward<P> a) {
  using T = typename P::T;
  using Reducer = std::conditional_t<kMean, Sum<T, P::kSize>, Maximum<T, P::kSize>>;
  constexpr int kLength = kStripLength<P, kStride>, kRows = (kLength - 1) * kStride + kHeight;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;

  int group = blockIdx.x * kPoolThreads + threadIdx.x;
  const int pack = a.channels.packs.take(group);
  Point<int> o = a.places.take(group);
  if (group >= a.channels.groups) return;
  o.h *= kLength;
  const auto x = a.channels.cursor(static_cast<const T*>(a.data.x), a.inputs, group, pack);
  const auto y = a.channels.cursor(static_cast<T*>(a.data.y), a.outputs, group, pack);

  // A row in the padding reads the nearest real one, which the window holds anyway; a mean drops
  // it.
  const int top = H.source(o.h, 0);
  const Range<int> ds = D.taps_inside(o.d), ws = X.taps_inside(o.w);
  Reducer rows[kRows];
#pragma unroll 1
  for (int td = ds.begin; td < ds.end; ++td) {
#pragma unroll 1
    for (int tw = ws.begin; tw < ws.end; ++tw) {
      const int column = a.window.input_index(D.source(o.d, td), 0, X.source(o.w, tw));
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        rows[r].add(x.load(column + min(max(top + r, 0), H.input - 1) * X.input));
      }
    }
  }
  if constexpr (kMean) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (unsigned(top + r) >= unsigned(H.input)) rows[r] = {};
    }
  }

  const int across = a.counted_taps(D, o.d) * a.counted_taps(X, o.w);
  const int low = a.exclude_padding ? 0 : -H.before;
  const int high = a.exclude_padding ? H.input : H.input + H.after;
#pragma unroll
  for (int i = 0; i < kLength; ++i) {
    if (o.h + i >= H.output) break;
    Reducer window = rows[i * kStride];
#pragma unroll
    for (int t = 1; t < kHeight; ++t) window.add(rows[i * kStride + t]);
    const int output = a.window.output_index(o.d, o.h + i, o.w);
    if constexpr (kMean) {
      const int first = top + i * kStride, down = min(first + kHeight, high) - max(first, low);
      y.store(output, window.mean(a.fixed_divisor != 0 ? a.fixed_divisor : across * down));
    } else {
      y.store(output, window.values);
    }
  }
}

template <class P>
Grid grid_of(const Forward<P>& a) {
  const int64_t threads =
      int64_t{a.channels.groups} * a.channels.packs * a.places.volume() * a.lanes;
  return {ceil_div(threads, kPoolThreads), kPoolThreads};
}

// Runs the strip kernel of this height if it suits the problem.
template <class P, int kHeight, int kStride>
bool try_strips(const PoolProblem& p, const PoolData& data, const Context& context) {
  const auto& [d, h, w] = p.window.axes;
  if (h.kernel != kHeight || h.stride != kStride || h.dilation != 1) return false;
  Forward<P> a{{p, data}, {d.output, ceil_div(h.output, kStripLength<P, kStride>), w.output}};
  if (a.lanes > 1 || p.window.taps() > 512) return false;
  launch(p.op == PoolOp::kAverage ? pool_strips<P, true, kHeight, kStride>
                                  : pool_strips<P, false, kHeight, kStride>,
         grid_of(a), context, a);
  return true;
}

}  // namespace

void pool_forward(const PoolProblem& problem, const PoolData& data, const Context& context) {
  PoolProblem p = problem;
  p.window = merge_whole_rows(p.window);
  with_pool_packing(p, data, [&]<class P>() {
    if constexpr (sizeof(typename P::I) == 4) {
      using S = StripPacking<P>;
      if (!data.indices &&
          (try_strips<S, 2, 2>(p, data, context) || try_strips<S, 3, 2>(p, data, context) ||
           try_strips<S, 3, 1>(p, data, context) || try_strips<S, 5, 1>(p, data, context))) {
        return;
      }
    }
    const Forward<P> a{{p, data}, box_of<typename P::I>(p.window, &Axis::output)};
    launch(p.op == PoolOp::kAverage ? pool_windows<P, Result::kMean>
           : data.indices           ? pool_windows<P, Result::kMaximumAndIndex>
                                    : pool_windows<P, Result::kMaximum>,
           grid_of(a), context, a);
  });
}

}  // namespace pyconv::cuda
