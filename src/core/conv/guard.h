// Decides whether an algorithm that mixes its inputs, such as Winograd's or an FFT, may make a
// result. The promise is an error of at most kTolerance times S, the sum of |a||b| over the
// result's own terms. But such an algorithm's error follows everything that it mixed, inside the
// window or not. So the guard compares an estimate of that error with a lower bound of S. Both come
// from a few sums over each operand alone, which cost far less than the products.
//
// The bound. Pick any level L for the operand b, and call s = max(1 - |b| / L, 0) the shortfall of
// an element. Then |b| >= L (1 - s), and by the Cauchy-Schwarz inequality
//
//   S >= L (sum |a| - sqrt(sum a^2 * sum s^2)).
//
// This is positive if b is dense and a is not too sparse. It is a fifth of S for Gaussian b and an
// a that has been through a ReLU.
//
// The estimate. The algorithm supplies the mixed norm: the product of the 2-norms of the operands
// that it mixed into the result, times the gain of its transforms. The error is taken as
// `roundings` units of roundoff of that.
//
// No estimate can make whole numbers exact, so those are never admitted.
#pragma once

#include <algorithm>
#include <limits>

#include "core/elementwise/math.h"

namespace pyconv::guard {

// In units of roundoff: 335 for float, and 900 for double.
template <class W>
inline constexpr W kTolerance =
    (sizeof(W) == 4 ? 2e-5 : 1e-13) / (std::numeric_limits<W>::epsilon() / 2);

// The level, as a share of the mean of |b| over any sample. Every choice is sound, and this one
// gives about the best bound.
inline constexpr double kLevel = 0.4;

// Norms between these can be squared, multiplied and transformed without overflow, and what
// underflows beside them does not matter.
template <class W>
inline constexpr W kSmallestNorm = sizeof(W) == 4 ? 0x1p-50 : 0x1p-490;
template <class W>
inline constexpr W kLargestNorm = sizeof(W) == 4 ? 0x1p54 : 0x1p502;

// The functions below take scalars or vectors.

// L times s.
template <class V>
PYCONV_INLINE V shortfall(V magnitude, V level) {
  return level - (magnitude < level ? magnitude : level);
}

// Zero for a whole number, and positive for any other.
template <class W, class V>
PYCONV_INLINE V fraction(V magnitude) {
  constexpr W kWhole = 1 / std::numeric_limits<W>::epsilon();  // as is every number above it
  return magnitude < kWhole ? math::absolute((magnitude + kWhole) - kWhole - magnitude) : V{};
}

// The rounding errors of unrelated terms cancel. They grow with the partial sums, and so with the
// `correlation` of consecutive terms. Those of equal terms do not cancel at all: `ties` is the
// share of such terms in a `run` that is summed in one go. The constants come from a search for the
// worst data, which tests/ops/test_winograd_guard.py repeats.
PYCONV_INLINE double roundings(double correlation, double ties, int64_t run) {
  const double r = std::min(std::abs(correlation), 1 - std::min(16.0 / run, 0.5));
  return 2.5 * (1 + 2 * r) / (1 - r) + 2 * run * std::max(ties - 0.02, 0.0);
}

// Whether the result is accurate. `sum` and `squares` are of |a| over its terms, `shortfalls` is at
// least the sum of s^2, and `error` is roundings times the mixed norm, over L. False for any NaN.
template <class W, class V>
PYCONV_INLINE auto admits(V sum, V squares, V shortfalls, V error) {
  const V bound = sum - math::square_root(squares) * math::square_root(shortfalls);
  return error <= kTolerance<W> * bound;
}

// The error of any result of an FFT of so many levels, in units of roundoff. It has three sources:
//
//   noise    max |x| times the 2-norm of w, from roundings that are unrelated
//   leakage  the product of the spectra's peaks, as each leaks into bins where the other may be
//   echoes   max |y|, which inexact twiddles repeat in other parts of the tile
//
// The factors come from a search for the worst data: flat, periodic, chirped, sparse and random
// signals, under all kinds of envelope.
PYCONV_INLINE double fft_roundings(double levels, double noise, double leakage, double echoes) {
  return std::sqrt(levels) * (2.5 * noise + leakage + 3.5 * echoes);
}

// An FFT's share of the tolerance. The rest is a margin, and room for the last few roundings.
inline constexpr double kFftShare = 0.75;
template <class W>
inline constexpr double kFftTolerance =
    kFftShare * kTolerance<W> * std::numeric_limits<W>::epsilon() / 2;

}  // namespace pyconv::guard
