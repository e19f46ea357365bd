// What a mean divides by, and dividing without a division.
#pragma once

#include "core/pool/problem.h"
#include "cuda/device/index.h"
#include "cuda/device/pack.cuh"

namespace pyconv::cuda {

// Of a whole number, to within a rounding error or two, and exact for a power of two.
template <class W>
PYCONV_DEVICE W reciprocal(W value) {
  W result = ptx::reciprocal(value);
#pragma unroll
  for (int i = 0; i < (sizeof(W) == 8 ? 2 : 0); ++i)
    result = fma(result, fma(-value, result, W{1}), result);
  return result;
}

template <class W>
struct Scale {
  W divisor, inverse;

  Scale() = default;
  PYCONV_DEVICE explicit Scale(W divisor) : divisor(divisor), inverse(reciprocal(divisor)) {}

  // The quotient is corrected once, to be exact wherever it can be, unless T is too short to tell.
  template <class T>
  PYCONV_DEVICE W divide(W sum) const {
    const W quotient = sum * inverse;
    if constexpr (sizeof(T) == 2) return quotient;
    return isfinite(quotient) ? fma(fma(-quotient, divisor, sum), inverse, quotient) : quotient;
  }
};

// The divisors of undilated windows, none of which overhangs filled padding.
class MeanDivisor {
 public:
  MeanDivisor(const PoolProblem& p) : override_(p.divisor), short_override_(p.divisor) {
    for (int i = 0; i < kMaxAxes; ++i) {
      const Axis& axis = p.window.axes[i];
      counted_[i] = p.exclude_padding ? Range<int>{0, int(axis.input)}
                                      : Range<int>{int(-axis.before), int(axis.input + axis.after)};
      // Windows that have gone round a circular axis are whole too.
      if (p.is_filled()) counted_[i] = {-int(kIntLimit), int(kIntLimit)};
    }
  }

  // The taps of window o that count on axis i.
  PYCONV_DEVICE int taps(int i, const FastAxis<int>& axis, int o) const {
    const int first = axis.source(o, 0);
    return min(first + axis.kernel, counted_[i].end) - max(first, counted_[i].begin);
  }
  PYCONV_DEVICE bool is_overridden() const { return short_override_ != 0; }
  template <class W>
  PYCONV_DEVICE W of(int taps) const {
    return !is_overridden() ? W(taps) : sizeof(W) == 8 ? W(override_) : W(short_override_);
  }

 private:
  Range<int> counted_[kMaxAxes];
  double override_;
  float short_override_;
};

}  // namespace pyconv::cuda
