// Activations of values that will be stored as type T.
//
// A tensor core makes a result in less time than the library's exponential takes. So 16-bit results
// get the hardware's approximations, whose error is under a tenth of float16's rounding.
#pragma once

#include "core/elementwise/activation_functions.h"
#include "cuda/device/pack.cuh"

namespace pyconv::cuda {
namespace quick {

inline constexpr float kLog2E = std::numbers::log2e_v<float>;

template <class Function>
PYCONV_DEVICE float apply(Function f, float x) {
  return f(x);
}
PYCONV_DEVICE float apply(activations::Relu, float x) { return ptx::max_nan(x, 0.f); }
PYCONV_DEVICE float apply(activations::Hardswish, float x) {
  return ptx::max_nan(x, -3.f) * __saturatef(x * (1.f / 6) + 0.5f);
}
PYCONV_DEVICE float apply(activations::Sigmoid, float x) {
  return ptx::reciprocal(1 + ptx::exp2(x * -kLog2E));
}
PYCONV_DEVICE float apply(activations::Silu, float x) {
  return ptx::max_nan(x, -1000.f) * apply(activations::Sigmoid{}, x);
}
// The general form cancels near 0.
PYCONV_DEVICE float apply(activations::Tanh, float x) {
  return fabsf(x) < 0x1p-7f ? x : 1 - 2 * ptx::reciprocal(1 + ptx::exp2(x * (2 * kLog2E)));
}
// The normal distribution's tail beyond a, up to kFarTail. The polynomial is a minimax fit to log2.
inline constexpr float kFarTail = 13.5f;
PYCONV_DEVICE float normal_tail(float a) {
  return ptx::exp2(activations::polynomial(a, 4.05618146e-8, -2.40011745e-6, 6.08961680e-5,
                                           -8.79498037e-4, 8.16749921e-3, -5.29982067e-2,
                                           -0.459681257, -1.15068017, -1.00004183));
}
PYCONV_DEVICE float apply(activations::Gelu, float x) {
  const float a = fminf(fabsf(x), kFarTail);
  return ptx::max_nan(x, 0.f) - a * normal_tail(a);
}

// Gradients are summed, and may cancel, so these keep float32's accuracy. GELU's fit would not.
template <class Function>
PYCONV_DEVICE float derivative(Function f, float x) {
  return f.derivative(x);
}
PYCONV_DEVICE float derivative(activations::Silu, float x) {
  const float s = apply(activations::Sigmoid{}, x);
  return s + fminf(fmaxf(x, -1000.f), 1000.f) * (s - s * s);
}

}  // namespace quick

template <class T, int kCount>
PYCONV_DEVICE void activate_inline(const Activation& activation, Wide<T> (&values)[kCount]) {
  if (!activation) return;
  with_activation(activation, [&](auto f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (sizeof(T) == 2) {
        values[i] = quick::apply(f, values[i]);
      } else {
        values[i] = f(values[i]);
      }
    }
  });
}

template <class T>
__device__ __noinline__ Pack<Wide<T>> activated(Activation activation, Pack<Wide<T>> pack) {
  activate_inline<T>(activation, pack.words);
  return pack;
}

// The same in far less code: only ReLU is inline.
template <class T, int kCount>
PYCONV_DEVICE void activate_by_calls(const Activation& activation, Wide<T> (&values)[kCount]) {
  constexpr int kSize = kPackSize<Wide<T>>;
  if (!activation) [[likely]]
    return;
  if (activation.kind == Activation::kRelu) return activate_inline<T>({Activation::kRelu}, values);
#pragma unroll
  for (int first = 0; first < kCount; first += kSize) {
    const auto pack = activated<T>(
        activation, Pack<Wide<T>>::of([&](int j) { return values[min(first + j, kCount - 1)]; }));
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (first + j < kCount) values[first + j] = pack[j];
    }
  }
}

}  // namespace pyconv::cuda
