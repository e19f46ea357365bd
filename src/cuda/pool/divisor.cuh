// Dividing a mean's sum without a division.
#pragma once

#include "cuda/device/pack.cuh"
#include "cuda/pool/divisor.h"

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

}  // namespace pyconv::cuda
