// Which of the later rounds (guard.cuh) a pair takes: those that take less time than the direct
// sums that they save.
//
// Every block decides for itself, from records that only earlier rounds write. So all agree, and
// none has to wait for another.
#pragma once

#include "cuda/filter/fft/guard.cuh"

namespace pyconv::cuda::filter::fft {

// Every magnitude in this bin of the survey, and in those after it, is less than this.
PYCONV_DEVICE double top_of_bin(const Pair& pair, int bin) {
  const int exponent = exponent_of(peak_of_x(pair)) + 1 - bin * kBinBits;
  return __hiloint2double(min(max(exponent, 1), 2046) << 20, 0);
}

// As many of the brightest bins as pay.
PYCONV_DEVICE bool choose_outliers(const Arguments& a, Pair& pair) {
  constexpr int kFewestBins = 2;
  const double most = outliers_that_pay(a);
  uint32_t count = 0;
  int bin = 0;
#pragma unroll 1
  while (bin < kBins && count + pair.bins[bin] <= most) count += pair.bins[bin++];
  pair.least_outlier = bin < kBins ? top_of_bin(pair, bin) : 0;
  return count > 0 && bin >= kFewestBins;
}

// If enough values lie far below the peak, the bright ones start well above their mean exponent.
PYCONV_DEVICE void choose_faint(const Arguments& a, Pair& pair) {
  constexpr int kFirstBin = 10 / kBinBits, kMargin = 6 / kBinBits, kFewestBins = 4 / kBinBits;
  float count = 0, depth = 0;
#pragma unroll 4
  for (int bin = kFirstBin; bin < kBins; ++bin)
    count += pair.bins[bin], depth += float(bin) * pair.bins[bin];
  const double base = 2.0 * a.taps;
  if (count <= a.volume / 32 || !Census::is_exact(a, pair.kinds & kNotFinite ? base * base : base))
    return;
  pair.least_bright = top_of_bin(pair, max(int(depth / count + 0.5f) - kMargin, kFewestBins));
}

// A round costs about as much as 16 terms for each point, and a doubt takes at least 200.
PYCONV_DEVICE bool is_wanted(const Arguments& a, Pair& pair, Round round) {
  if (round == kSettle) return pair.marks > 0;
  const Weights& w = *a.memory.weights;
  const bool is_spoilt = pair.kinds & kNotFinite;
  if (!can_take_rounds(a, pair)) return false;
  if (round == kOutliers)
    return pair.rounds[kSurvey].is_wanted && (choose_outliers(a, pair) || pair.has_no_results);
  if (round == kFaint) return pair.has_faint_windows;
  if (round > kLowW) return pair.rounds[kLowW].is_wanted;

  Round last = kValues;  // that counted the doubts
  for (const Round earlier : {kOutliers, kCensus, kMagnitudes}) {
    if (earlier < round && pair.rounds[earlier].is_wanted) last = earlier;
  }
  const double doubts = pair.rounds[last].doubts, cost = 16.0 * (1 << a.levels);
  // Where sums merely cancel, one doubt in a thousand is grave.
  const bool is_grave = (pair.rounds[last].grave_doubts - doubts / 200) * a.taps > cost;
  if (round == kSurvey) return pair.has_no_results || is_grave || doubts > a.volume / 2;
  if (round == kCensus) {
    if (pair.rounds[kSurvey].is_wanted) choose_faint(a, pair);
    return is_spoilt || is_grave;
  }
  const bool cancels = (pair.kinds & kNegative) || ((w.kinds & kNegative) && (w.kinds & kPositive));
  if (round == kMagnitudes) return cancels && doubts * (200 + a.taps / 16.0) > cost;
  // Beside a blank area, a direct sum skips most of its window.
  const double terms = pair.has_blank_windows ? fmin(a.taps, 300 + a.taps / 20.0) : a.taps;
  return doubts * terms > 3 * cost && (!cancels || pair.rounds[kMagnitudes].is_wanted) &&
         Units::can_split(peak_of_x(pair)) && Units::can_split(w.sum);
}

}  // namespace pyconv::cuda::filter::fft
