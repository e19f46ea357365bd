// What the pooling kernels share: their argument, and reducing one window.
#pragma once

#include <cmath>

#include "core/pool.h"
#include "cuda/device/channels.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda {

inline constexpr int kPoolThreads = 256;

// The same pooling with its last two axes merged while each window spans whole rows, so that a
// global window is one run of memory.
inline Window merge_whole_rows(Window window) {
  auto& [d, h, w] = window.axes;
  for (int i = 0; i < 2; ++i) {
    if (w.kernel != w.input || w.output > 1 || w.before || w.dilation > 1 || h.dilation > 1) break;
    w = {h.input * w.input,  h.output,         h.kernel * w.input, h.stride * w.input, 1,
         h.before * w.input, h.after * w.input};
    h = std::exchange(d, Axis{});
  }
  for (Axis& axis : window.axes) {
    if (axis.output == 1) axis.stride = axis.span();
  }
  return window;
}

template <class P>
struct Pooling {
  using T = typename P::T;
  using I = typename P::I;
  using W = Wide<T>;

  PoolData data;
  Channels<P> channels;
  FastWindow<I> window;
  I inputs, outputs;
  bool exclude_padding;
  W fixed_divisor;  // or 0 if it varies
  int lanes;        // that share a window, taking turns along its rows

  Pooling(const PoolProblem& p, const PoolData& data)
      : data(data),
        channels(p.batch, p.channels, p.order),
        window(p.window),
        inputs(p.window.inputs()),
        outputs(p.window.outputs()),
        exclude_padding(p.exclude_padding),
        fixed_divisor(p.divisor) {
    const auto always_whole = [&](const Axis& a) {
      const auto taps = p.exclude_padding ? &Axis::taps_inside : &Axis::taps_inside_padding;
      return (a.*taps)(0).size() == a.kernel && (a.*taps)(a.output - 1).size() == a.kernel;
    };
    if (!p.divisor && std::ranges::all_of(p.window.axes, always_whole))
      fixed_divisor = p.window.taps();

    // Lanes help where windows are far apart: to coalesce, or to find enough threads.
    const Axis& w = p.window.width();
    const int64_t threads = int64_t{channels.groups} * channels.packs * outputs;
    const uint64_t useful = std::clamp<int64_t>(std::min(w.stride, w.kernel) / 3, 1, 32);
    lanes = channels.inner == 1 ? std::bit_floor(useful) : 1;
    while (2 * lanes <= useful && threads * lanes < 1 << 17) lanes *= 2;
  }

  PYCONV_DEVICE I counted_taps(const FastAxis<I>& axis, I o) const {
    return (exclude_padding ? axis.taps_inside(o) : axis.taps_inside_padding(o)).size();
  }
  PYCONV_DEVICE W divisor(Point<I> o) const {
    if (fixed_divisor != 0) return fixed_divisor;
    return counted_taps(window.d, o.d) * counted_taps(window.h, o.h) * counted_taps(window.w, o.w);
  }

  // Passes this lane's share of window `o` to reducer.add(pack, pixel), in memory order.
  template <class Reducer>
  PYCONV_DEVICE void scan(const Cursor<P, const T>& x, Point<I> o, int lane,
                          Reducer& reducer) const {
    const auto &D = window.d, &H = window.h, &X = window.w;
    const Range<I> ds = D.taps_inside(o.d), hs = H.taps_inside(o.h), ws = X.taps_inside(o.w);
    const I step = lanes * X.dilation;
#pragma unroll 1
    for (I td = ds.begin; td < ds.end; ++td) {
#pragma unroll 1
      for (I th = hs.begin; th < hs.end; ++th) {
        const I row = window.input_index(D.source(o.d, td), H.source(o.h, th), 0);
        const I end = row + X.source(o.w, ws.end);
#pragma unroll 1
        for (I pixel = row + X.source(o.w, ws.begin + lane); pixel < end; pixel += 2 * step) {
          const bool two = pixel + step < end;
          const auto first = x.load(pixel), second = x.load(two ? pixel + step : pixel);
          reducer.add(first, pixel);
          if (two) reducer.add(second, pixel + step);
        }
      }
    }
  }

  // Gives every lane of a window the whole result. All threads of the warp must call it.
  template <class Reducer>
  PYCONV_DEVICE void combine_lanes(Reducer& reducer) const {
    for (int distance = 1; distance < lanes; distance *= 2) {
      reducer.merge([&](auto value) { return __shfl_xor_sync(~0u, value, distance); });
    }
  }
};

// ---- Reducers of packs ----

template <class T, int kSize>
struct Sum {
  using W = Wide<T>;
  W values[kSize] = {};

  PYCONV_DEVICE void add(const Pack<T, kSize>& pack, int64_t = 0) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) values[j] += pack[j];
  }
  PYCONV_DEVICE void add(const Sum& other) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) values[j] += other.values[j];
  }
  template <class Exchange>
  PYCONV_DEVICE void merge(Exchange exchange) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) values[j] += exchange(values[j]);
  }
  // The quotient is corrected once, which makes it exact wherever it can be.
  PYCONV_DEVICE Pack<T, kSize> mean(W divisor) const {
    const W scale = 1 / divisor;
    return Pack<T, kSize>::rounded([&](int j) {
      const W quotient = values[j] * scale;
      if constexpr (sizeof(T) == 2) return quotient;
      return isfinite(quotient) ? fma(fma(-quotient, divisor, values[j]), scale, quotient)
                                : quotient;
    });
  }
};

// Sum for windows so large that its rounding errors would add up.
template <class T, int kSize>
struct BlockedSums : Sum<T, kSize> {
  Sum<T, kSize> run;
  int length = 0;

  PYCONV_DEVICE void add(const Pack<T, kSize>& pack, int64_t) {
    run.add(pack);
    if (++length % 512 == 0) flush();
  }
  PYCONV_DEVICE void flush() { Sum<T, kSize>::add(std::exchange(run, {})); }
};

template <class T, int kSize>
struct Maximum {
  using Values = Pack<T, kSize>;
  Values values = Values::rounded([](int) { return -INFINITY; });

  template <class Word>
  PYCONV_DEVICE static Word larger(Word a, Word b) {
    if constexpr (Values::kPaired) {
      return ptx::max_nan(T{}, a, b);
    } else if constexpr (sizeof(T) == 8) {
      return b > a || b != b ? b : a;
    } else {
      return narrow<T>(ptx::max_nan(widen(a), widen(b)));
    }
  }
  PYCONV_DEVICE void add(const Values& pack, int64_t = 0) {
#pragma unroll
    for (int i = 0; i < Values::kWords; ++i) {
      values.words[i] = larger(values.words[i], pack.words[i]);
    }
  }
  PYCONV_DEVICE void add(const Maximum& other) { add(other.values); }
  template <class Exchange>
  PYCONV_DEVICE void merge(Exchange exchange) {
#pragma unroll
    for (auto& word : values.words) word = larger(word, exchange(word));
  }
};

// The first of equal maxima, or the last NaN.
template <class T, int kSize, class I>
struct ArgMax {
  using W = Wide<T>;
  W values[kSize];
  I pixels[kSize];

  // `first` is the window's first pixel, which wins if all are minus infinity.
  PYCONV_DEVICE explicit ArgMax(I first) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) values[j] = -INFINITY, pixels[j] = first;
  }
  PYCONV_DEVICE void add(const Pack<T, kSize>& pack, I pixel) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const W value = pack[j];
      if ((value > values[j]) | (value != value)) values[j] = value, pixels[j] = pixel;
    }
  }
  template <class Exchange>
  PYCONV_DEVICE void merge(Exchange exchange) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const W own = values[j], value = exchange(own);
      const I pixel = exchange(pixels[j]);
      const bool wins = value != value ? own == own || pixel > pixels[j]
                                       : value > own || (value == own && pixel < pixels[j]);
      if (wins) values[j] = value, pixels[j] = pixel;
    }
  }
};

template <class I>
PYCONV_DEVICE I first_pixel(const FastWindow<I>& window, Point<I> o) {
  const auto first = [](const FastAxis<I>& axis, I o) {
    return axis.source(o, axis.taps_inside(o).begin);
  };
  return window.input_index(first(window.d, o.d), first(window.h, o.h), first(window.w, o.w));
}

// Calls body.operator()<Packing>() for the problem.
template <class Body>
void with_pool_packing(const PoolProblem& p, const PoolData& data, Body body) {
  const __int128 elements =
      __int128{p.batch + 8} * (p.channels + 8) * std::max(p.window.inputs(), p.window.outputs());
  const bool aligned = is_aligned(data.x) && is_aligned(data.y) && is_aligned(data.indices) &&
                       is_aligned(data.dy) && is_aligned(data.dx);
  with_float_type(p.dtype, [&]<class T>() {
    with_packing<T>(fits_int(p.window) && elements < kIntLimit,
                    p.order == Order::kChannelsLast && p.channels % kPackSize<T> == 0 && aligned,
                    body);
  });
}

}  // namespace pyconv::cuda
