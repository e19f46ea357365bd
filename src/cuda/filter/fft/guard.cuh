// Keeps each result within the bound of its own window, with no word to the host.
//
// A transform's error follows the whole pair, and the bound follows S, the sum of |x||w| over one
// window. A result is stored once it is known to be right, and until then it is doubtful.
//
//   1. Values. NaN and infinities are transformed as zeros. A result stands if its own magnitude,
//      which is at most S, allows the error.
//   2. Census, if a pair has many doubts or is not finite. A transform of small whole numbers
//      counts what each window holds: nothing, faint values, bright ones, or NaN and infinities.
//   3. Faint values, if some lie far below the rest, as beside a star or a fill value. Windows that
//      hold no others take their results from a transform of those alone.
//   4. A warp sums each doubtful window's terms, until they show that S is large enough, or to the
//      end. Then that sum is the result.
#pragma once

#include "core/conv/guard.h"
#include "cuda/device/pack.cuh"
#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

PYCONV_DEVICE uint32_t kind_of(double value) {
  if (value != value) return kNaN;
  const uint32_t sign = value > 0 ? kPositive : value < 0 ? kNegative : kZero;
  if (isinf(value)) return sign | (value > 0 ? kPlusInfinity : kMinusInfinity);
  return sign | (guard::fraction<double>(fabs(value)) > 0 ? kFraction : 0);
}

// Whether the peaks of y and of the spectra are measured. Float32 can spare the digits that their
// upper bounds cost.
PYCONV_INLINE bool measures_peaks(const FilterProblem& p) { return p.wide == DType::kFloat64; }

// Values below this share of the peak count towards the level of the faint ones.
inline constexpr double kFaintShare = 0x1p-10;

// What the census makes of x. Each class outweighs a whole window of those below it.
class Census {
 public:
  PYCONV_DEVICE Census(const Arguments& a, const Pair& pair) {
    const double base = 2.0 * a.taps, spoilt = pair.kinds & kNotFinite ? base : 1;
    const bool has_faint = pair.faint_count > a.volume / 32 && is_exact(a, base * spoilt);
    if (has_faint) {
      const int mean_exponent = pair.faint_exponents / pair.faint_count - 1023;
      least_bright =
          fmin(ldexp(128.0, mean_exponent), __longlong_as_double(pair.peaks[kValues].x) / 16);
    }
    bright_ = has_faint ? base : 1, spoilt_ = bright_ * base;
  }

  // Whether counts come out within a half, if the greatest class has this value.
  PYCONV_DEVICE static bool is_exact(const Arguments& a, double greatest) {
    return greatest * a.taps < 0x1p46;
  }

  PYCONV_DEVICE static bool is_wanted(const Arguments& a, const Pair& pair) {
    if (a.memory.weights->kinds & kNotFinite) return false;
    if (pair.kinds & kNotFinite) return is_exact(a, 2.0 * a.taps);
    // In signed data one doubt in a thousand is grave, and the first terms settle it.
    const double points = 1 << a.levels, grave = pair.grave_doubts - pair.doubts / 200.0;
    return grave * a.taps > 8 * points || pair.doubts > 0.75 * points;
  }

  PYCONV_DEVICE double class_of(double x) const {
    return !isfinite(x) ? spoilt_ : x == 0 ? 0 : fabs(x) < least_bright ? 1 : bright_;
  }

  // From a window's count.
  PYCONV_DEVICE bool is_empty(double count) const { return count < 0.5; }
  PYCONV_DEVICE bool is_faint(double count) const { return count < bright_ - 0.5; }
  PYCONV_DEVICE bool is_finite(double count) const { return count < spoilt_ - 0.5; }

  double least_bright = 0;

 private:
  double bright_, spoilt_;
};

// The result of every window that is not finite, or 0 if they may differ.
PYCONV_DEVICE double spoilt_result(const Arguments& a, const Pair& pair) {
  const uint32_t x = pair.kinds & kNotFinite;
  const uint32_t w =
      a.memory.weights->kinds & (kPositive | kNegative | (a.grid.p.skips_zeros ? 0 : kZero));
  if (x == kNaN) return NAN;
  if (__popc(x) > 1 || (w != kPositive && w != kNegative)) return 0;
  return (x == kPlusInfinity) == (w == kPositive) ? INFINITY : -INFINITY;
}

// Decides whether the results of a round stand.
class Judge {
 public:
  PYCONV_DEVICE Judge(const Arguments& a, const Pair& pair, Round round) {
    const FilterProblem& p = a.grid.p;
    const Weights& w = *a.memory.weights;
    const auto [x, spectrum, y] = pair.peaks[round];
    const double x_peak = __longlong_as_double(x), most = 1.5 * x_peak * w.sum;
    // Squares can underflow, and then the sum stands in for their root.
    const double w_norm = w.squares > 0x1p-900 ? sqrt(w.squares) : w.sum;
    const double leakage =
        __longlong_as_double(spectrum) * __longlong_as_double(a.memory.batch->kernel_peak);
    error_ = 0x1p-53 * (measures_peaks(p) ? guard::fft_roundings(a.levels, 1.5 * x_peak * w_norm,
                                                                 leakage, __longlong_as_double(y))
                                          : guard::fft_roundings(a.levels, most, most, most));

    const bool is_float = p.wide == DType::kFloat32, has_whole_w = !(w.kinds & kFraction);
    snaps_ = has_whole_w || is_integer(p.y_type);
    const double tolerance = is_float ? guard::kFftTolerance<float> : guard::kFftTolerance<double>;
    need = (1 + snaps_) * error_ * (1 + 1 / tolerance);
    if (has_whole_w && error_ >= 0.5) need = fmax(need, (is_float ? 0x1p22 : 0x1p51) + 2 * error_);
    if (has_whole_w && error_ < 0.5 && !(pair.kinds & kFraction)) need = 0;
    if (!(error_ < INFINITY)) need = INFINITY;
  }

  // Whole numbers must come out exact, and a result that is truncated must not fall short of one.
  PYCONV_DEVICE double snapped(double result) const {
    return snaps_ && fabs(rint(result) - result) <= error_ ? rint(result) + 0.0 : result;
  }
  PYCONV_DEVICE bool admits(double result) const {
    return fabs(result) >= need && isfinite(result);
  }
  PYCONV_DEVICE bool is_grave(double result) const { return !(fabs(result) * 1000 >= need); }

  double need;  // the S that allows the error

 private:
  double error_;
  bool snaps_;
};

}  // namespace pyconv::cuda::filter::fft
