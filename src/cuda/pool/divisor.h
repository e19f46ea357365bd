// What a mean divides by, as a kernel's argument.
#pragma once

#include <algorithm>

#include "core/pool/problem.h"
#include "cuda/device/index.h"

namespace pyconv::cuda {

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
  PYCONV_INLINE int taps(int i, const FastAxis<int>& axis, int o) const {
    const int first = axis.source(o, 0);
    return std::min(first + axis.kernel, counted_[i].end) - std::max(first, counted_[i].begin);
  }
  PYCONV_INLINE bool is_overridden() const { return short_override_ != 0; }
  template <class W>
  PYCONV_INLINE W of(int taps) const {
    return !is_overridden() ? W(taps) : sizeof(W) == 8 ? W(override_) : W(short_override_);
  }

 private:
  Range<int> counted_[kMaxAxes];
  double override_;
  float short_override_;
};

}  // namespace pyconv::cuda
