// A run of results along one axis of a tile, in one thread's registers.
#pragma once

#include "cuda/device/long_sum.cuh"
#include "cuda/filter/tiled/arguments.h"

namespace pyconv::cuda::filter::tiled {

// In both reductions, x counts as x * gain. A gain of -1 turns the maximum into the minimum, and a
// small power of two keeps the sum of a mean from overflowing.
struct Sum {
  static constexpr bool kRounds = true;
  static constexpr float kIdentity = 0;
  template <class W>
  PYCONV_DEVICE static W join(W a, W b) {
    return a + b;
  }
};

struct Maximum {
  static constexpr bool kRounds = false;
  static constexpr float kIdentity = -INFINITY;
  PYCONV_DEVICE static float join(float a, float b) { return ptx::max_nan(a, b); }
  PYCONV_DEVICE static double join(double a, double b) { return a > b || a != a ? a : b; }
};

template <class W>
using Run = W[kRun];

// Adds a line of taps to a run. The window of x rotates through the registers, so each tap costs
// one load. A sum has its gain in the weights. `make_room` comes before each chunk of taps.
template <class Reduction, bool kSkipsZeros, class W>
PYCONV_DEVICE void slide(Run<W>& run, const W* x, int pitch, const W* weights, int taps, W gain,
                         auto make_room) {
  Run<W> window;
  const auto next = [&] {
    const W value = *x;
    x += pitch;
    return Reduction::kRounds ? value : value * gain;
  };
  const auto chunk = [&](int count) {
    make_room();
    Pack<W> pack;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if (t == count) break;
      if (t % kPackSize<W> == 0) pack = Pack<W>::load(weights + t);
      const W weight = pack[t % kPackSize<W>];
      window[(t + kRun - 1) % kRun] = next();
      if (kSkipsZeros && weight == 0) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const W value = window[(t + i) % kRun];
        run[i] = Reduction::join(run[i], Reduction::kRounds ? value * weight : value);
      }
    }
  };

#pragma unroll
  for (int i = 0; i < kRun - 1; ++i) window[i] = next();
#pragma unroll 1
  for (; taps >= kRun; taps -= kRun, weights += kChunk) chunk(kRun);
  if (taps > 0) chunk(taps);
}

// A box of at least kRun taps, after van Herk, Gil and Werman. The run's windows share a middle,
// and each adds to it a suffix of what lies before and a prefix of what lies after. Nothing is
// subtracted, so a NaN or a bright pixel's rounding error stays in its own windows.
template <class Reduction, class W>
PYCONV_DEVICE void long_box(Run<W>& run, const W* x, int pitch, int taps, W gain) {
  const auto with = [&](W so_far, int i) { return Reduction::join(so_far, x[i * pitch] * gain); };
  W middle = Reduction::kIdentity, total = 0;
  int t = kRun - 1;
#pragma unroll 1
  for (; t + kRun <= taps; t += kRun) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) middle = with(middle, t + i);
    if constexpr (Reduction::kRounds) carry(total, middle);
  }
#pragma unroll 2
  for (; t < taps; ++t) middle = with(middle, t);

  run[kRun - 1] = Reduction::kRounds ? middle + total : middle;
#pragma unroll
  for (int i = kRun - 2; i >= 0; --i) run[i] = with(run[i + 1], i);
  W prefix = Reduction::kIdentity;
#pragma unroll
  for (int i = 1; i < kRun; ++i) {
    prefix = with(prefix, taps + i - 1);
    run[i] = Reduction::join(run[i], prefix);
  }
}

}  // namespace pyconv::cuda::filter::tiled
