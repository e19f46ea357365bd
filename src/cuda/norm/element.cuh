// The arithmetic of one pack of elements, which all the norm kernels share.
#pragma once

#include "cuda/device/activation.cuh"
#include "cuda/norm/kernels.h"
#include "cuda/norm/sums.cuh"

namespace pyconv::cuda::norm {

// Calls body.operator()<T, kSize>() for a `size` that pack_size gave.
template <class Body>
void with_pack(DType dtype, int size, Body body) {
  with_float_type(dtype, [&]<class T>() {
    size > 1 ? body.template operator()<T, kPackSize<T>>() : body.template operator()<T, 1>();
  });
}

// Parameters and running statistics are stored as T, or as its wide type.
template <class T, int kSize = 1>
PYCONV_DEVICE Pack<Wide<T>, kSize> load_either(const void* data, bool is_wide, int64_t index,
                                               Wide<T> if_absent = 0) {
  using Wides = Pack<Wide<T>, kSize>;
  if (!data) return Wides::of([&](int) { return if_absent; });
  if (sizeof(T) > 2 || is_wide) return Wides::load(static_cast<const Wide<T>*>(data) + index);
  const auto pack = Pack<T, kSize>::load(static_cast<const T*>(data) + index);
  return Wides::of([&](int j) { return pack[j]; });
}

template <class T>
PYCONV_DEVICE void store_either(void* data, bool is_wide, int64_t index, Wide<T> value) {
  if (!data) return;
  if (is_wide) {
    static_cast<Wide<T>*>(data)[index] = value;
  } else {
    static_cast<T*>(data)[index] = narrow<T>(value);
  }
}

template <class T, int kSize = 1>
PYCONV_DEVICE Pack<Wide<T>, kSize> weight_of(const Call& a, int64_t channel) {
  return load_either<T, kSize>(a.weight, a.wide_parameters, channel, 1);
}
template <class T, int kSize = 1>
PYCONV_DEVICE Pack<Wide<T>, kSize> bias_of(const Call& a, int64_t channel) {
  return load_either<T, kSize>(a.bias, a.wide_parameters, channel);
}

// The same for one number, which is not converted, and so not waited for, until it is used.
template <class T>
struct Pending {
  Wide<T> wide = 0;
  T narrow{};

  PYCONV_DEVICE Pending(const void* data, bool is_wide, int index, Wide<T> if_absent = 0) {
    if (!data) {
      wide = if_absent;
    } else if (sizeof(T) > 2 || is_wide) {
      wide = static_cast<const Wide<T>*>(data)[index];
    } else {
      narrow = static_cast<const T*>(data)[index];
    }
  }
  PYCONV_DEVICE Wide<T> operator*() const { return sizeof(T) > 2 ? wide : wide + widen(narrow); }
};

// Has the grid's first blocks fetch the parameters to L2, so that none waits for memory later.
template <class T>
PYCONV_DEVICE void prefetch_parameters(const Call& a, int64_t channels) {
  const int64_t at = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * 64;
  if (at >= channels * (a.wide_parameters ? sizeof(Wide<T>) : sizeof(T))) return;
  if (a.weight) ptx::prefetch_to_l2(static_cast<const std::byte*>(a.weight) + at);
  if (a.bias) ptx::prefetch_to_l2(static_cast<const std::byte*>(a.bias) + at);
}

template <class R>
struct Statistics {
  R mean, variance, rstd;  // which is NaN if the variance overflows

  PYCONV_DEVICE Statistics(const Call& a, const Moments<R>& m)
      : mean(m.mean * R(a.inverse_scale)),
        variance(m.squares * R(a.variance_factor)),
        rstd(isfinite(variance) ? rsqrt(variance + R(a.eps)) : NAN) {}
};

template <class T>
PYCONV_DEVICE void store_statistics(const Call& a, int64_t set, Wide<T> mean, Wide<T> rstd) {
  store_either<T>(a.mean, true, set, mean), store_either<T>(a.rstd, true, set, rstd);
}
template <class T>
PYCONV_DEVICE Wide<T> statistic(const void* data, int64_t set) {
  return load_either<T>(data, true, set)[0];
}

// Zeros unless `valid`.
template <class T, int kSize>
PYCONV_DEVICE Pack<T, kSize> load_if(bool valid, const void* data, int64_t offset) {
  return valid ? Pack<T, kSize>::load(static_cast<const T*>(data) + offset) : Pack<T, kSize>{};
}

// Rounds and stores value(0), value(1), ...
template <class T, int kSize, class Value>
PYCONV_DEVICE void store(void* data, int64_t offset, Value value) {
  Pack<T, kSize>::rounded(value).store(static_cast<T*>(data) + offset);
}

// A thread's packs from several rows, end to end. Working on them together, it tests the call's
// options once for all.
template <class T, int kSize, int kRows, class Row>
PYCONV_DEVICE Pack<T, kSize * kRows> joined(Row row) {
  Pack<T, kSize> packs[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) packs[i] = row(i);
  if constexpr (kSize == 1) {
    return Pack<T, kRows>::of([&](int i) { return packs[i].words[0]; });
  } else {
    constexpr int kWords = Pack<T, kSize>::kWords;
    Pack<T, kSize * kRows> all;
#pragma unroll
    for (int k = 0; k < kRows * kWords; ++k) all.words[k] = packs[k / kWords].words[k % kWords];
    return all;
  }
}

// The activation of affine(j) + residual[j]. The usual activations are inline.
template <class T, int kSize, class Affine>
PYCONV_DEVICE Pack<Wide<T>, kSize> results(const Call& a, Pack<T, kSize> residual, Affine affine) {
  auto y = Pack<Wide<T>, kSize>::of(affine);
  if (a.residual) y = decltype(y)::of([&](int j) { return y[j] + residual[j]; });
  if (a.activation.kind <= Activation::kRelu) {
    if (a.activation) activate_inline<T>({Activation::kRelu}, y.words);
  } else if (sizeof(T) == 2 && a.activation.kind == Activation::kSilu) {
    activate_inline<T>({Activation::kSilu}, y.words);
  } else if (a.activation.kind == Activation::kRelu6) {
    activate_inline<T>({Activation::kRelu6}, y.words);
  } else if (a.activation.kind == Activation::kLeakyRelu) {
    activate_inline<T>({Activation::kLeakyRelu, a.activation.slope}, y.words);
  } else {
    activate_by_calls<T>(a.activation, y.words);
  }
  return y;
}

template <class T, int kSize, class Affine>
PYCONV_DEVICE void store_y(const Call& a, int64_t offset, Pack<T, kSize> residual, Affine affine) {
  const auto y = results(a, residual, affine);
  store<T, kSize>(a.y, offset, [&](int j) { return y[j]; });
}

template <class T, class Function>
PYCONV_DEVICE Wide<T> slope(Function f, Wide<T> x) {
  if constexpr (sizeof(T) == 2) {
    return quick::derivative(f, x);
  } else {
    return f.derivative(x);
  }
}

template <class T>
__device__ __noinline__ Pack<Wide<T>> slopes(Activation activation, Pack<Wide<T>> x) {
  return with_activation(activation, [&](auto f) {
    return Pack<Wide<T>>::of([&](int j) { return slope<T>(f, x[j]); });
  });
}

// What the activation's slope is found from, besides x: y, the residual, or null.
PYCONV_DEVICE const void* slope_source(const Call& a) {
  return !a.activation ? nullptr : a.y ? a.y : a.residual;
}

// The gradient of the activation's argument. `source` is from slope_source. Where the slope is zero
// so is the gradient, whatever dy holds.
template <class T, int kSize, class Affine>
PYCONV_DEVICE Pack<Wide<T>, kSize> gradient(const Call& a, Pack<T, kSize> dy, Pack<T, kSize> source,
                                            Affine affine) {
  using R = Wide<T>;
  using Wides = Pack<R, kSize>;
  if (!a.activation) return Wides::of([&](int j) { return dy[j]; });
  Wides z;
  if (a.y) {
    z = Wides::of([&](int j) { return source[j]; });
  } else {
    z = Wides::of(affine);
    if (a.residual) z = Wides::of([&](int j) { return z[j] + source[j]; });
  }
  const auto inlined = [&](auto f) { z = Wides::of([&](int j) { return slope<T>(f, z[j]); }); };
  if (a.activation.kind == Activation::kRelu) {
    return Wides::of([&](int j) { return z[j] <= 0 ? 0 : dy[j]; });
  } else if (a.activation.kind == Activation::kRelu6) {
    return Wides::of([&](int j) { return z[j] <= 0 || z[j] >= 6 ? 0 : dy[j]; });
  } else if (a.activation.kind == Activation::kLeakyRelu) {
    inlined(activations::LeakyRelu{a.activation.slope});
  } else if (sizeof(T) == 2 && a.activation.kind == Activation::kSilu) {
    inlined(activations::Silu{});
  } else {
    constexpr int kPart = kPackSize<R>;
#pragma unroll
    for (int first = 0; first < kSize; first += kPart) {
      const auto part =
          slopes<T>(a.activation, Pack<R>::of([&](int j) { return z[(first + j) % kSize]; }));
#pragma unroll
      for (int j = 0; j < kPart && j < kSize; ++j) z.words[first + j] = part[j];
    }
  }
  return Wides::of([&](int j) { return z[j] == 0 ? 0 : z[j] * dy[j]; });
}

}  // namespace pyconv::cuda::norm
