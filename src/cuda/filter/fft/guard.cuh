// Keeps each result within the bound of its own window, with no word to the host.
//
// A transform's error follows the whole pair, and the bound follows S, the sum of |x||w| over one
// window. A result is stored once it is known to be right, and until then it is doubtful. After the
// first round, a pair takes only those that its doubts call for.
//
//   Values      NaN and infinities are transformed as zeros. A result stands if its own magnitude,
//               which is at most S, allows the error.
//   Census      A transform of small whole numbers counts what each window holds: nothing, faint
//               values, bright ones, or NaN and infinities.
//   Faint       Where values lie far below the rest, as beside a star or a fill value, the windows
//               that hold no others take their results from a transform of those alone.
//   Magnitudes  The transform of |x| and |w| gives S itself, for sums that cancel.
//   Low, high   x w = x_high w_low + x_low w + x_high w_high. The first two are small, and so are
//               their errors, and the last is rounded to its exact value. That gains about 16 bits.
//
// At the end a warp sums each doubtful window's terms, until they show that S is large enough. If
// they never do, that sum is the result.
#pragma once

#include "core/conv/guard.h"
#include "cuda/device/pack.cuh"
#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

PYCONV_DEVICE uint32_t kind_of(double value) {
  if (value != value) return kNaN;
  const uint32_t sign = value > 0 ? kPositive : value < 0 ? kNegative : kZero;
  if (isinf(value)) return sign | (value > 0 ? kPlusInfinity : kMinusInfinity);
  return sign | (rint(value) != value ? kFraction : 0);
}

PYCONV_DEVICE double peak_of_x(const Pair& pair) {
  return __longlong_as_double(pair.peaks[kValues].x);
}

// Whole numbers come out within a half while max |x| times the sum of |w| has so many bits.
inline constexpr int kExactBits = 46;

// Values below this share of the peak count towards the level of the faint ones.
inline constexpr double kFaintShare = 0x1p-10;

// What the census makes of x. Each class outweighs a whole window of those below it.
class Census {
 public:
  PYCONV_DEVICE Census(const Arguments& a, const Pair& pair) {
    const double base = 2.0 * a.taps, spoilt = pair.kinds & kNotFinite ? base : 1;
    const bool has_faint = pair.faint_count > unsigned(a.volume / 32) && is_exact(a, base * spoilt);
    if (has_faint) {
      const int mean_exponent = int(1.0f * pair.faint_exponents / pair.faint_count) - 1023;
      least_bright_ = fmin(ldexp(128.0, mean_exponent), peak_of_x(pair) / 16);
    }
    bright_ = has_faint ? base : 1, spoilt_ = bright_ * base;
  }

  // Given the value of the greatest class.
  PYCONV_DEVICE static bool is_exact(const Arguments& a, double greatest) {
    return greatest * a.taps < 1ll << kExactBits;
  }

  PYCONV_DEVICE bool is_faint_value(double x) const { return fabs(x) < least_bright_; }
  PYCONV_DEVICE double class_of(double x) const {
    return !isfinite(x) ? spoilt_ : x == 0 ? 0 : is_faint_value(x) ? 1 : bright_;
  }

  // From a window's count.
  PYCONV_DEVICE bool is_empty(double count) const { return count < 0.5; }
  PYCONV_DEVICE bool is_faint(double count) const { return count < bright_ - 0.5; }
  PYCONV_DEVICE bool is_finite(double count) const { return count < spoilt_ - 0.5; }

 private:
  double least_bright_ = 0, bright_, spoilt_;
};

// The high parts of x and w are multiples of these powers of two.
struct Units {
  PYCONV_DEVICE Units(const Arguments& a, const Pair& pair) {
    const int w_bits = (kExactBits + 32 - __clz(a.taps)) / 2;
    x = unit_of(peak_of_x(pair), kExactBits - 1 - w_bits),
    w = unit_of(a.memory.weights->sum, w_bits);
  }

  PYCONV_DEVICE static bool can_split(double value) { return value > 0x1p-400 && value < 0x1p400; }
  // It takes `value` below 2^bits.
  PYCONV_DEVICE static double unit_of(double value, int bits) {
    return __hiloint2double(((__double2hiint(value) >> 20) + 1 - bits) << 20, 0);
  }
  PYCONV_DEVICE static double nearest_multiple(double value, double unit) {
    const double inverse = __hiloint2double((2046 << 20) - __double2hiint(unit), 0);
    return rint(value * inverse) * unit;
  }

  double x, w;
};

// What a round after the first transforms.
class Parts {
 public:
  PYCONV_DEVICE Parts(const Arguments& a, const Pair& pair, Round round)
      : round_(round),
        census_(a, pair),
        units_(a, pair),
        // A zero weight never fills a window, but it spreads a NaN unless it is skipped.
        counts_zeros_(!a.grid.p.skips_zeros && (a.memory.batch->kinds & kNotFinite)) {}

  PYCONV_DEVICE double of_x(double x) const {
    if (round_ == kCensus) return census_.class_of(x);
    if (!isfinite(x)) return 0;
    if (round_ == kFaint) return census_.is_faint_value(x) ? x : 0;
    if (round_ == kMagnitudes) return fabs(x);
    const double high = Units::nearest_multiple(x, units_.x);
    return round_ == kLowX ? x - high : high;
  }

  PYCONV_DEVICE double of_w(double w) const {
    if (round_ == kCensus) return w != 0 || counts_zeros_;
    if (round_ == kMagnitudes) return fabs(w);
    const double high = Units::nearest_multiple(w, units_.w);
    return round_ == kLowW ? w - high : high;
  }

 private:
  Round round_;
  Census census_;
  Units units_;
  bool counts_zeros_;
};

// Whether a round would take less time than the sums that it saves. One costs about as much as 16
// terms for each point, and a doubt takes at least 200.
PYCONV_DEVICE bool is_wanted(const Arguments& a, const Pair& pair, Round round) {
  const Weights& w = *a.memory.weights;
  const double cost = 16.0 * (1 << a.levels);
  if (w.kinds & kNotFinite) return false;
  if (round == kCensus) {
    if (pair.kinds & kNotFinite) return Census::is_exact(a, 2.0 * a.taps);
    // Where sums merely cancel, one doubt in a thousand is grave.
    return (pair.grave_doubts - pair.doubts / 200.0) * a.taps > cost;
  }
  const bool cancels = (pair.kinds & kNegative) || ((w.kinds & kNegative) && (w.kinds & kPositive));
  if (round == kMagnitudes) return cancels && pair.doubts * (200 + a.taps / 16.0) > cost;
  return 1.0 * pair.doubts * a.taps > 3 * cost && (!cancels || pair.wants[kMagnitudes]) &&
         Units::can_split(peak_of_x(pair)) && Units::can_split(w.sum);
}

// The result of every window that is not finite, or 0 if they may differ.
PYCONV_DEVICE double spoilt_result(const Arguments& a, const Pair& pair) {
  const uint32_t x = pair.kinds & kNotFinite;
  const uint32_t w =
      a.memory.weights->kinds & (kPositive | kNegative | (a.grid.p.skips_zeros ? 0 : kZero));
  if (x == kNaN) return NAN;
  if (__popc(x) > 1 || (w != kPositive && w != kNegative)) return 0;
  return (x == kPlusInfinity) == (w == kPositive) ? INFINITY : -INFINITY;
}

// Decides whether results stand, after kValues, kFaint or kHigh.
class Judge {
 public:
  PYCONV_DEVICE Judge(const Arguments& a, const Pair& pair, Round round) {
    const FilterProblem& p = a.grid.p;
    const Weights& w = *a.memory.weights;
    // Squares can underflow, and then the sum stands in for their root.
    const double w_norm = w.squares > 0x1p-900 ? sqrt(w.squares) : w.sum;
    error_ = error_of(a, pair, round == kHigh ? kLowX : round, w.sum, w_norm, w.peak);
    if (round == kHigh) {
      const double low = Units(a, pair).w / 2;
      error_ += error_of(a, pair, kLowW, low * a.taps, low * sqrt(1.0 * a.taps),
                         a.memory.batch->kernel_peak);
      error_ *= 2;  // as the sum of the three parts is rounded
    }

    const bool is_float = p.wide == DType::kFloat32, has_whole_w = !(w.kinds & kFraction);
    snaps = has_whole_w || is_integer(p.y_type);
    need = (1 + snaps) * error_ *
           (1 + (is_float ? 1 / guard::kFftTolerance<float> : 1 / guard::kFftTolerance<double>));
    if (has_whole_w && error_ >= 0.5) need = fmax(need, (is_float ? 0x1p22 : 0x1p51) + 2 * error_);
    if (has_whole_w && error_ < 0.5 && !(pair.kinds & kFraction)) need = 0;
    if (!(error_ < INFINITY)) need = INFINITY;
  }

  // Whole numbers must come out exact, and a result that is truncated must not fall short of one.
  PYCONV_DEVICE double snapped(double result) const {
    return snaps && fabs(rint(result) - result) <= error_ ? rint(result) + 0.0 : result;
  }
  // Given a result, or another lower bound of its S.
  PYCONV_DEVICE bool admits(double bound) const { return (fabs(bound) >= need) & isfinite(bound); }
  PYCONV_DEVICE bool is_grave(double result) const { return !(fabs(result) * 1000 >= need); }

  double need;  // the S that allows the error
  bool snaps;

 private:
  PYCONV_DEVICE static double error_of(const Arguments& a, const Pair& pair, Round round,
                                       double w_sum, double w_norm, unsigned long long w_peak) {
    const auto [x, spectrum, y] = pair.peaks[round];
    const double x_peak = 1.5 * __longlong_as_double(x);  // of a complex number
    double noise = x_peak * w_sum, leakage = noise, echoes = noise;
    if (measures_peaks(a.grid.p, round)) {
      noise = x_peak * w_norm, echoes = __longlong_as_double(y);
      leakage = __longlong_as_double(spectrum) * __longlong_as_double(w_peak);
    }
    return 0x1p-53 * guard::fft_roundings(a.levels, noise, leakage, echoes);
  }

  double error_;
};

// What a round after the first makes of a doubtful result.
class Review {
 public:
  struct Verdict {
    double result;  // if it is not finite and does not stand, only a direct sum can help
    bool stands, is_faint;
  };

  PYCONV_DEVICE Review(const Arguments& a, const Pair& pair, Round round)
      : round_(round),
        judge_(a, pair, round == kFaint || round == kHigh ? round : kValues),
        census_(a, pair),
        spoilt_(spoilt_result(a, pair)) {
    const Units units(a, pair);
    unit_ = units.x * units.w;
  }

  PYCONV_DEVICE Verdict operator()(double found, double earlier) const {
    if (round_ == kFaint) return judged(found);
    if (round_ == kCensus) {
      if (census_.is_empty(found)) return {0, true};
      if (census_.is_faint(found)) return {earlier, false, true};
      if (census_.is_finite(found)) return {earlier, judge_.admits(earlier)};
      return {spoilt_ != 0 ? spoilt_ : NAN, spoilt_ != 0};
    }
    if (!isfinite(earlier)) return {earlier};
    if (round_ == kMagnitudes) return {earlier, judge_.admits(0.999 * found)};
    if (round_ == kHigh) return judged(earlier + Units::nearest_multiple(found, unit_));
    return {round_ == kLowW ? found : earlier + found};
  }

 private:
  PYCONV_DEVICE Verdict judged(double result) const {
    result = judge_.snapped(result);
    return {result, judge_.admits(result)};
  }

  Round round_;
  Judge judge_;
  Census census_;
  double spoilt_, unit_;
};

}  // namespace pyconv::cuda::filter::fft
