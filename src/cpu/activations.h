// Quicker forms of some activations, for vectors. They give 0 for a result close to underflow,
// since one subnormal lane can cost a processor more than all the rest of the arithmetic.
#pragma once

#include "core/elementwise/activation_functions.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// The shortest forms are for float32, and need products that are not rounded before they are added.
#ifdef __FP_FAST_FMAF
template <class V>
inline constexpr bool kHasShortForms = std::is_same_v<V, Vector<float>>;
#else
template <class V>
inline constexpr bool kHasShortForms = false;
#endif

// a * b + c, rounded once. The compiler makes one instruction of this loop.
template <class V>
PYCONV_INLINE V multiply_add(V a, V b, V c) {
  V result;
#pragma GCC unroll 1
  for (size_t i = 0; i < sizeof a / sizeof a[0]; ++i) result[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return result;
}

// These two keep a NaN. Left to itself, the compiler compares with a constant and then blends.
PYCONV_INLINE Vector<float> at_least(float bound, Vector<float> x) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(-1, splat(bound), x);
#elif defined(__AVX2__)
  return _mm256_max_ps(splat(bound), x);
#else
  return bound > x ? splat(bound) : x;
#endif
}

PYCONV_INLINE Vector<float> at_most(float bound, Vector<float> x) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_ps(-1, splat(bound), x);
#elif defined(__AVX2__)
  return _mm256_min_ps(splat(bound), x);
#else
  return bound < x ? splat(bound) : x;
#endif
}

// e^(-x / kDivisor), as 2^n times a minimax polynomial in what n leaves of x. Past float32's range,
// up to e^89, the power is infinite.
template <int kDivisor, class V>
struct Exponential {
  using F = math::Format<V>;
  static constexpr double k = -1.0 / kDivisor;

  PYCONV_INLINE explicit Exponential(V x) {
    constexpr float kRounder = F::kRounder + F::kBias;
    const V biased = x * float(k * std::numbers::log2e) + kRounder;
    power = V(typename F::Bits(biased) << F::kMantissa);
    rest = multiply_add(biased - kRounder, F::all(kDivisor * std::numbers::ln2), x);
  }
  PYCONV_INLINE V mantissa() const {
    return activations::polynomial(rest, 0.0082901456 * k * k * k * k * k,
                                   0.0418988582 * k * k * k * k, 0.1666764397 * k * k * k,
                                   0.4999914271 * k * k, 0.9999997037 * k, 1.0);
  }

  V power, rest;
};

// e^-|x|, in half the instructions of math::exponential.
template <class V>
PYCONV_INLINE V decay(V x) {
  using F = math::Format<V>;
  const V exponent = -math::absolute(x), least = F::all(-F::kBias * F::kLn2High);
  V n;
  const V reduced = F::reduced_exponential(least > exponent ? least : exponent, n);
  return reduced * F::power_of_two(n) + F::power_of_two(n);
}

template <class V>
PYCONV_INLINE V silu(V x) {
  if constexpr (kHasShortForms<V>) {
    const V bounded = at_least(-88.5, x);
    const Exponential<1, V> e(at_most(30, bounded));
    return bounded / (e.mantissa() * e.power + 1);
  } else {
    const V small = decay(x), least = activations::all<V>(-1000);
    return (x < 0 ? (least > x ? least : x) * small : x) / (1 + small);
  }
}

// relu(x) - a Q(a), where a is |x| and Q the normal distribution's tail.
template <class V>
PYCONV_INLINE V gelu(V x) {
  static_assert(!math::Format<V>::kIsDouble);
  using activations::polynomial;
  const V size = math::absolute(x), a = size > 12.9f ? V{} : size;
  if constexpr (kHasShortForms<V>) {
    // Q(a) is e^(-a^2 / 2) times a minimax ratio. The exponential would magnify a^2's rounding.
    const V square = a * a;
    Exponential<2, V> e(square);
    e.rest += multiply_add(a, a, -square);
    const V above = polynomial(a, 6.9509260093e-6, 0.39861937084, 2.9926590283, 9.4639815648,
                               13.950193348),
            below = polynomial(a, 1.0, 7.4855176506, 24.9008733879, 41.1890670291, 27.9003901243);
    return at_least(0, x) - above / below * e.mantissa() * (a * e.power);
  } else {
    return activations::Relu{}(x)-a * activations::normal_tail(a);
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
