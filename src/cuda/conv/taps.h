// The taps that reach an input, in closed form. They are evenly spaced, and so are the outputs that
// they belong to; and inputs a stride apart have the same ones. So a strided backward-data pass is
// `stride` dense convolutions, its phases, and never multiplies an inserted zero.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/device/index.h"

namespace pyconv::cuda {

inline constexpr int64_t kLongestStride = 1 << 15;  // so that its square fits an int

// Step u of a run pairs position `source + u * source_step` with tap `tap + u * tap_step`.
struct TapRun {
  int source, tap, count;
};

class TapAxis {
 public:
  TapAxis() = default;
  TapAxis(const Axis& axis)
      : kernel_(axis.kernel),
        dilation_(axis.dilation),
        lead_(floor_div(axis.before, axis.stride)),
        offset_(floor_mod(axis.before, axis.stride)),
        stride_(axis.stride),
        common_(std::gcd(axis.stride, axis.dilation)),
        period_(axis.stride / common_),
        spacing_(axis.dilation / common_) {
    while (int64_t{inverse_} * spacing_ % period_ != 1 % period_) ++inverse_;
  }

  // How far apart the taps of a run are, and the outputs.
  PYCONV_INLINE const Divisor<int>& period() const { return period_; }
  PYCONV_INLINE int spacing() const { return spacing_; }

  // The run that reads input i, with outputs rising and taps falling. Some outputs may not exist.
  PYCONV_INLINE TapRun readers(int i) const {
    int whole = i + offset_;
    const int residue = stride_.take(whole);
    int reduced = residue;
    if (common_.take(reduced) != 0) return {};
    reduced *= inverse_;
    const int lowest = period_.take(reduced);
    if (lowest >= kernel_) return {};
    const int count = period_.quotient(kernel_ - 1 - lowest) + 1;
    const int highest = lowest + (count - 1) * period_;
    return {whole + lead_ - stride_.quotient(highest * dilation_ - residue), highest, count};
  }

 private:
  int kernel_, dilation_, lead_, offset_;
  Divisor<int> stride_, common_, period_;
  int spacing_, inverse_ = 0;  // spacing * inverse is 1 modulo the period
};

// Null if kernels that index with an int can take the problem a sample at a time.
inline const char* refusal_for_size(const Window& window, int64_t channels, int64_t filters) {
  const auto fits = [](int64_t a, int64_t b) { return __int128{a} * b < kIntLimit; };
  if (!fits_int(window) || !fits(window.inputs(), channels) || !fits(window.outputs(), filters)) {
    return "a sample has 2^31 elements or more";
  }
  for (const Axis& axis : window.axes) {
    if (std::max(axis.stride, axis.dilation) > kLongestStride)
      return "a stride or dilation is over 32768";
  }
  return nullptr;
}

}  // namespace pyconv::cuda
