// What a window is reduced to, for a pack of channels. `merge` combines the lanes that share one.
#pragma once

#include <cmath>

#include "cuda/pool/divisor.cuh"

namespace pyconv::cuda {

template <class T, int kSize>
struct Sum {
  using W = Wide<T>;
  W values[kSize] = {};

  PYCONV_DEVICE void add(const Pack<T, kSize>& pack, int64_t = 0) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) values[j] += pack[j];
  }
  PYCONV_DEVICE void add_constant(W value, int count) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) values[j] += value * count;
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
  PYCONV_DEVICE Pack<T, kSize> mean(const Scale<W>& scale) const {
    return Pack<T, kSize>::rounded([&](int j) { return scale.template divide<T>(values[j]); });
  }
};

// Sum for windows so large that its rounding errors would add up.
template <class T, int kSize>
struct BlockedSums : Sum<T, kSize> {
  Sum<T, kSize> run;
  int length = 0;

  PYCONV_DEVICE void add(const Pack<T, kSize>& pack, int64_t = 0) {
    run.add(pack);
    if (++length % 128 == 0) flush();
  }
  PYCONV_DEVICE void flush() { Sum<T, kSize>::add(std::exchange(run, {})); }
};

// The larger, or NaN if either is.
PYCONV_DEVICE float larger(float a, float b) { return ptx::max_nan(a, b); }
PYCONV_DEVICE double larger(double a, double b) { return b > a || b != b ? b : a; }

template <class T, int kSize>
struct Maximum {
  using Values = Pack<T, kSize>;
  Values values = Values::rounded([](int) { return -INFINITY; });

  template <class Word>
  PYCONV_DEVICE static Word larger(Word a, Word b) {
    if constexpr (Values::kPaired) {
      return ptx::max_nan(T{}, a, b);
    } else {
      return narrow<T>(cuda::larger(widen(a), widen(b)));
    }
  }
  PYCONV_DEVICE void add(const Values& pack, int64_t = 0) {
#pragma unroll
    for (int i = 0; i < Values::kWords; ++i) {
      values.words[i] = larger(values.words[i], pack.words[i]);
    }
  }
  PYCONV_DEVICE void add_constant(Wide<T> value, int) {
    add(Values::rounded([&](int) { return value; }));
  }
  PYCONV_DEVICE void add(const Maximum& other) { add(other.values); }
  template <class Exchange>
  PYCONV_DEVICE void merge(Exchange exchange) {
#pragma unroll
    for (auto& word : values.words) word = larger(word, exchange(word));
  }
};

// The first of equal maxima, or the last NaN, of those met in memory order.
template <class W, class I = int>
struct Winner {
  W value;
  I place;

  PYCONV_DEVICE void meet(W other, I other_place) {
    if ((other > value) | (other != other)) value = other, place = other_place;
  }
};

template <class T, int kSize, class I>
struct ArgMax {
  using W = Wide<T>;
  Winner<W, I> winners[kSize];

  // `first` is the window's first pixel, which wins if all are minus infinity.
  PYCONV_DEVICE explicit ArgMax(I first) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) winners[j] = {-INFINITY, first};
  }
  PYCONV_DEVICE void add(const Pack<T, kSize>& pack, I pixel) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) winners[j].meet(pack[j], pixel);
  }
  template <class Exchange>
  PYCONV_DEVICE void merge(Exchange exchange) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const W own = winners[j].value, value = exchange(own);
      const I pixel = exchange(winners[j].place);
      const bool wins = value != value ? own == own || pixel > winners[j].place
                                       : value > own || (value == own && pixel < winners[j].place);
      if (wins) winners[j] = {value, pixel};
    }
  }
};

}  // namespace pyconv::cuda
