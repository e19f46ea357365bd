// What a window is reduced to, for a pack of channels. `merge` combines the lanes that share one.
#pragma once

#include <cmath>

#include "cuda/device/pack.cuh"

namespace pyconv::cuda {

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
  // `scale` is 1 / divisor. The quotient is corrected once, to be exact wherever it can be.
  PYCONV_DEVICE Pack<T, kSize> mean(W divisor, W scale) const {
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

}  // namespace pyconv::cuda
