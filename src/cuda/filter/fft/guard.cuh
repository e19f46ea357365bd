// Keeps each result within the bound of its own window, with no word to the host.
//
// A transform's error follows the whole pair, and the bound follows S, the sum of |x||w| over one
// window. A result is stored once it is known to be right, and until then it is doubtful. After the
// first round, a pair takes only those that its doubts call for.
//
//   Values      NaN and infinities are transformed as zeros. A result stands if its own magnitude,
//               which is at most S, allows the error.
//   Outliers    If a few values are far brighter than the rest, as stars are, the first round is
//               made again without them, and their terms are summed directly (outliers.cuh). Where
//               its first step foresees that, the first round stops there.
//   Plus, minus Where infinities meet weights of both signs, or each other, one transform for each
//               sign counts the terms that they make positive, and negative. NaN has both signs.
//   Census      It finds what each window holds: nothing, faint values, bright ones, or NaN and
//               infinities. That takes bitmaps (classes.cuh) or, if some taps do not count, a
//               transform of small whole numbers.
//   Magnitudes  The transform of |x| and |w| gives S itself, for sums that cancel.
//   Low, high   x w = x_high w_low + x_low w + x_high w_high. The first two are small, and so are
//               their errors, and the last is rounded to its exact value. That gains about 16 bits.
//   Faint       Where values lie far below the rest, as beside a fill value, the windows that hold
//               no others take their results from a transform of those alone. Other doubtful
//               results keep that as a part, and then lack only their bright terms.
//
// What is still doubtful is summed directly (patches.cuh and settle.cuh).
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
  return __longlong_as_double(pair.rounds[kValues].x);
}

// As a double stores it.
PYCONV_DEVICE int exponent_of(double value) { return __double2hiint(value) >> 20 & 0x7ff; }

// The round that made the results which the census and the magnitudes then judge.
PYCONV_DEVICE Round base_of(const Pair& pair) {
  return pair.rounds[kOutliers].is_wanted ? kOutliers : kValues;
}

// Whole numbers come out within a half while max |x| times the sum of |w| has so many bits.
inline constexpr int kExactBits = 46;

// What the census makes of x. Each class outweighs a whole window of those below it.
class Census {
 public:
  PYCONV_DEVICE Census(const Arguments& a, const Pair& pair)
      : least_bright_(pair.least_bright),
        bright_(least_bright_ > 0 ? 2.0 * a.taps : 1),
        spoilt_(bright_ * 2 * a.taps) {}

  // Given the value of the greatest class.
  PYCONV_DEVICE static bool is_exact(const Arguments& a, double greatest) {
    return greatest * a.taps < 1ll << kExactBits;
  }

  PYCONV_DEVICE int class_of(double x) const {
    return !isfinite(x) ? 3 : x == 0 ? 0 : fabs(x) < least_bright_ ? 1 : 2;
  }
  PYCONV_DEVICE double count_of(int of_class) const {
    return of_class == 3 ? spoilt_ : of_class == 2 ? bright_ : of_class;
  }

  // From a window's count.
  PYCONV_DEVICE bool is_empty(double count) const { return count < 0.5; }
  PYCONV_DEVICE bool is_faint(double count) const { return count < bright_ - 0.5; }
  PYCONV_DEVICE bool is_finite(double count) const { return count < spoilt_ - 0.5; }

 private:
  double least_bright_, bright_, spoilt_;
};

PYCONV_DEVICE bool can_take_census(const Arguments& a) {
  return !(a.memory.weights->kinds & kNotFinite) && Census::is_exact(a, 2.0 * a.taps);
}

// A zero weight never fills a window, but it spreads a NaN unless it is skipped.
PYCONV_DEVICE bool counts_every_tap(const Arguments& a) {
  return !(a.memory.weights->kinds & kZero) || (!a.grid.p.skips_zeros && a.memory.batch->is_spoilt);
}

// Whether any round but the last can help.
PYCONV_DEVICE bool can_take_rounds(const Arguments& a, const Pair& pair) {
  return pair.kinds & kNotFinite ? can_take_census(a) : !(a.memory.weights->kinds & kNotFinite);
}

// As many as can be listed, and summed in a few terms for each result.
PYCONV_DEVICE double outliers_that_pay(const Arguments& a) {
  constexpr int kTermsToAResult = 8;
  return fmin(a.most_outliers(), 2.0 * kTermsToAResult * a.volume / a.taps);
}

// Whether a result may be much less than its S.
PYCONV_DEVICE bool cancels(const Arguments& a, const Pair& pair) {
  const uint32_t w = a.memory.weights->kinds;
  return (pair.kinds & kNegative) || ((w & kNegative) && (w & kPositive));
}

// The high parts of x and w are multiples of these powers of two.
struct Units {
  PYCONV_DEVICE Units(const Arguments& a, const Pair& pair)
      : x(unit_of(peak_of_x(pair), kExactBits - 1 - w_bits(a))), w(of_w(a)) {}

  PYCONV_DEVICE static int w_bits(const Arguments& a) {
    return (kExactBits + 32 - __clz(a.taps)) / 2;
  }
  PYCONV_DEVICE static double of_w(const Arguments& a) {
    return unit_of(a.memory.weights->sum, w_bits(a));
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

// Whether a few values are so bright that their noise alone would leave every window without one in
// doubt. It reads only what the first step of the first round wrote.
PYCONV_DEVICE bool skips_first_round(const Arguments& a, const Pair& pair) {
  if (pair.stars == 0 || pair.stars > 0.8 * outliers_that_pay(a)) return false;
  const Weights& w = *a.memory.weights;
  const double noise =
      guard::fft_roundings(a.levels, 1.5 * peak_of_x(pair) * sqrt(w.squares), 0, 0);
  const double tolerance =
      a.grid.p.wide == DType::kFloat32 ? guard::kFftTolerance<float> : guard::kFftTolerance<double>;
  return 0x1p-53 * noise > tolerance * __longlong_as_double(pair.sky) * w.sum &&
         can_take_rounds(a, pair) && Units::can_split(peak_of_x(pair));
}

// Whether a pair's values call for kPlus, or for kMinus.
PYCONV_DEVICE bool has_sign_for(const Pair& pair, Round round) {
  return pair.kinds & (kNaN | (round == kPlus ? kPlusInfinity : kMinusInfinity));
}

// In those rounds a positive term counts 1, and a negative one this, which outweighs all of them.
PYCONV_DEVICE double negative_count(const Arguments& a) { return Units::unit_of(a.taps, 0); }

// The values of x that a round after the first leaves out are those of at least this magnitude.
PYCONV_DEVICE double limit_of(const Pair& pair, Round round) {
  if (round == kFaint) return pair.least_bright;
  return round <= kMagnitudes && base_of(pair) == kOutliers ? pair.least_outlier : INFINITY;
}

// Turns x into what such a round transforms. for_each(visit) calls visit(x) on each value.
PYCONV_DEVICE void take_part_of_x(const Arguments& a, const Pair& pair, Round round,
                                  auto for_each) {
  if (round == kCensus) {
    const Census census(a, pair);
    return for_each([&](double& x) { x = census.count_of(census.class_of(x)); });
  }
  if (counts_signs(round)) {
    const double sign = round == kPlus ? 1 : -1;
    return for_each([&](double& x) { x = !(x * sign < INFINITY); });
  }
  const double limit = limit_of(pair, round);
  for_each([&](double& x) { x = fabs(x) < limit ? x : 0; });
  if (round == kMagnitudes) for_each([](double& x) { x = fabs(x); });
  if (!is_low_or_high(round)) return;
  const double unit = Units(a, pair).x;
  for_each([&](double& x) {
    const double high = Units::nearest_multiple(x, unit);
    x = round == kLowX ? x - high : high;
  });
}

PYCONV_DEVICE double part_of_w(const Arguments& a, Round round, double w) {
  if (counts_signs(round)) {
    if (w == 0) return a.grid.p.skips_zeros ? 0 : 1 + negative_count(a);
    return (w > 0) == (round == kPlus) ? 1 : negative_count(a);
  }
  if (round == kCensus) return w != 0;
  if (round == kMagnitudes) return fabs(w);
  const double high = Units::nearest_multiple(w, Units::of_w(a));
  return round == kLowW ? w - high : high;
}

// Whether a step of its own measures the peak of y, because its upper bound may be far too high.
// It is not if x is about flat: the product of the spectra's peaks is then twice the mean of y.
PYCONV_DEVICE bool measures_y(const Arguments& a, const Pair& pair, Round round) {
  const auto& peaks = pair.rounds[round];
  const Weights& w = *a.memory.weights;
  return !(__longlong_as_double(peaks.x) * w.sum <=
           1.5 * __longlong_as_double(peaks.spectrum) * __longlong_as_double(w.peak));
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

// Decides whether results stand, after kValues, kOutliers, kFaint or kHigh.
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

    const bool is_float = p.wide == DType::kFloat32;
    has_whole_w = !(w.kinds & kFraction);
    snaps = has_whole_w || is_integer(p.y_type);
    need = (1 + snaps) * error_ *
           (1 + (is_float ? 1 / guard::kFftTolerance<float> : 1 / guard::kFftTolerance<double>));
    if (has_whole_w && error_ >= 0.5) need = fmax(need, (is_float ? 0x1p22 : 0x1p51) + 2 * error_);
    if (has_whole_w && error_ < 0.5 && !(pair.kinds & kFraction)) need = 0;
    if (!(error_ < INFINITY)) need = INFINITY;
  }

  // Whole numbers must come out exact, and a result that is truncated must not fall short of one.
  PYCONV_DEVICE double snapped(double result) const {
    return snaps & (fabs(rint(result) - result) <= error_) ? rint(result) + 0.0 : result;
  }
  // With some terms that were summed directly.
  PYCONV_DEVICE double snapped_sum(double result, double terms) const {
    return snapped(has_whole_w ? result : result + terms) + (has_whole_w ? terms : 0);
  }
  // Given a result, or another lower bound of its S.
  PYCONV_DEVICE bool admits(double bound) const { return (fabs(bound) >= need) & isfinite(bound); }
  PYCONV_DEVICE bool is_grave(double result) const { return !(fabs(result) * 1000 >= need); }

  double need;  // the S that allows the error
  bool snaps, has_whole_w;

 private:
  PYCONV_DEVICE static double error_of(const Arguments& a, const Pair& pair, Round round,
                                       double w_sum, double w_norm, unsigned long long w_peak) {
    const auto& peaks = pair.rounds[round];
    const double x_peak = 1.5 * __longlong_as_double(peaks.x);  // of a complex number
    double noise = x_peak * w_sum, leakage = noise, echoes = noise;
    if (measures_peaks(a.grid.p, round)) {
      const bool has_y = is_low_or_high(round) || measures_y(a, pair, round);
      noise = x_peak * w_norm;
      echoes = has_y ? __longlong_as_double(peaks.y) : __longlong_as_double(peaks.x) * w_sum;
      leakage = __longlong_as_double(peaks.spectrum) * __longlong_as_double(w_peak);
    }
    return 0x1p-53 * guard::fft_roundings(a.levels, noise, leakage, echoes);
  }

  double error_;
};

// What a round makes of a doubtful result.
class Review {
 public:
  struct Verdict {
    double result;  // if it is not finite and does not stand, only a direct sum can help
    bool stands, is_faint, is_blank;
  };

  PYCONV_DEVICE Review(const Arguments& a, const Pair& pair, Round round)
      : judge(a, pair, round > kOutliers && round <= kMagnitudes ? base_of(pair) : round),
        is_spoilt(pair.kinds & kNotFinite),
        census_(a, pair),
        spoilt_(spoilt_result(a, pair)),
        follows_plus_(round == kMinus && has_sign_for(pair, kPlus)),
        awaits_minus_(round == kPlus && has_sign_for(pair, kMinus)) {
    const Units units(a, pair);
    unit_ = counts_signs(round) ? negative_count(a) : units.x * units.w;
  }

  // After kOutliers, `earlier` is the sum of their terms. kPlus stands for kMinus too. It has no
  // branches, so that several results can be in flight.
  template <Round kRound>
  PYCONV_DEVICE Verdict verdict(double found, double earlier, bool is_faint) const {
    const bool is_finite = isfinite(earlier);
    if (kRound == kOutliers) {
      return {judge.snapped_sum(found, earlier),
              bool(!is_spoilt & judge.admits(fabs(found) + fabs(earlier)))};
    }
    if (kRound == kPlus) {
      const double count = rint(found);
      // An infinity is an earlier count's, as that turned any overflow into NaN.
      double sum = follows_plus_ & isinf(earlier) ? earlier : 0;
      sum += Units::nearest_multiple(count, unit_) != count ? INFINITY : 0;
      sum -= count >= unit_ ? INFINITY : 0;
      if (sum == 0)
        return {is_finite ? earlier : NAN, bool(!awaits_minus_ & judge.admits(earlier))};
      return {sum, bool(!awaits_minus_ | (sum != sum))};
    }
    if (kRound == kCensus) {
      const bool is_empty = census_.is_empty(found), is_blank = census_.is_faint(found);
      const bool is_sound = census_.is_finite(found);
      const bool stands = is_empty | (is_sound ? judge.admits(earlier) : spoilt_ != 0);
      const double result = is_empty ? 0 : is_sound ? earlier : spoilt_ != 0 ? spoilt_ : NAN;
      return {result, stands, bool(is_blank & !stands), is_blank};
    }
    if (kRound == kMagnitudes) return {earlier, bool(is_finite & judge.admits(0.999 * found))};
    if (kRound == kLowW) return {is_finite ? found : earlier};
    if (kRound == kLowX) return {earlier + found};
    const double result =
        judge.snapped(kRound == kFaint ? found : earlier + Units::nearest_multiple(found, unit_));
    if (kRound == kFaint && !is_faint) return {is_finite ? found : earlier};
    return {result, judge.admits(result)};
  }

  Judge judge;
  bool is_spoilt;  // some of x is not finite

 private:
  Census census_;
  double spoilt_, unit_;
  bool follows_plus_, awaits_minus_;
};

}  // namespace pyconv::cuda::filter::fft
