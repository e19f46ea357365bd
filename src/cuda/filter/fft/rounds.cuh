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

// Whether the sample leaves a chance that two bins, the fewest that help, can be left out.
PYCONV_DEVICE bool may_have_outliers(const Arguments& a, const Pair& pair) {
  constexpr int kNoise = 64;  // as it takes runs of neighbours
  const double excess = pair.sample[0] + pair.sample[1] - 1.0 * kNoise;
  return excess * a.blocks_to_a_pair() <= 2 * outliers_that_pay(a);
}

// As many of the brightest bins as pay.
PYCONV_DEVICE bool choose_outliers(const Arguments& a, Pair& pair) {
  const double most = outliers_that_pay(a);
  uint32_t count = 0;
  int bin = 0;
#pragma unroll 1
  while (bin < kBins && count + pair.bins[bin] <= most) count += pair.bins[bin++];
  pair.least_outlier = bin < kBins ? top_of_bin(pair, bin) : 0;
  return count > 0 && bin >= 2;
}

// If enough values lie far below the peak, the bright ones start well above their mean exponent.
PYCONV_DEVICE void choose_faint(const Arguments& a, Pair& pair) {
  constexpr int kFirstBin = 10 / kBinBits, kMargin = 6 / kBinBits, kFewestBins = 4 / kBinBits;
  float count = 0, depth = 0;
  const bool is_sampled = !pair.rounds[kSurvey].is_wanted;
  const uint32_t* const bins = is_sampled ? pair.sample : pair.bins;
#pragma unroll 4
  for (int bin = kFirstBin; bin < kBins; ++bin) count += bins[bin], depth += float(bin) * bins[bin];
  const double base = 2.0 * a.taps;
  if (count * (is_sampled ? a.blocks_to_a_pair() : 1) <= a.volume / 32 ||
      !Census::is_exact(a, pair.kinds & kNotFinite ? base * base : base))
    return;
  pair.least_bright = top_of_bin(pair, max(int(depth / count + 0.5f) - kMargin, kFewestBins));
}

// A round costs about as much as 16 terms for each point, and a doubt takes at least 200.
PYCONV_DEVICE bool is_wanted(const Arguments& a, Pair& pair, Round round) {
  if (round == kSettle) return pair.marks > 0;
  if (round == kPatches)
    return pair.has_blank_windows && pair.marks * (200 + a.taps / 16.0) > 4.0 * (1 << a.levels);
  const Weights& w = *a.memory.weights;
  const bool is_spoilt = pair.kinds & kNotFinite;
  if (!can_take_rounds(a, pair)) return false;
  if (round == kSurvey)
    return pair.has_no_results || (pair.rounds[kSample].is_wanted && may_have_outliers(a, pair));
  if (round == kOutliers)
    return pair.rounds[kSurvey].is_wanted && (choose_outliers(a, pair) || pair.has_no_results);
  const bool has_signs = is_spoilt && spoilt_result(a, pair) == 0;
  if (counts_signs(round)) return has_signs && has_sign_for(pair, round);
  if (round == kFaint) return pair.has_faint_windows;
  if (round > kLowW) return pair.rounds[kLowW].is_wanted;

  Round last = kValues;  // that counted the doubts
  for (const Round earlier : {kOutliers, kPlus, kMinus, kCensus, kMagnitudes}) {
    if (earlier < round && pair.rounds[earlier].is_wanted) last = earlier;
  }
  const double doubts = pair.rounds[last].doubts, cost = 16.0 * (1 << a.levels);
  // Where sums merely cancel, one doubt in a thousand is grave.
  const bool is_grave = (pair.rounds[last].grave_doubts - doubts / 200) * a.taps > cost;
  if (round == kSample) return !pair.has_no_results && (is_grave || doubts > a.volume / 2);
  if (round == kCensus) {
    if (pair.rounds[kSample].is_wanted || pair.has_no_results) choose_faint(a, pair);
    return (is_spoilt && !has_signs) || is_grave;
  }
  if (round == kMagnitudes) return cancels(a, pair) && doubts * (200 + a.taps / 16.0) > cost;
  // Beside a blank area, patches skip most terms, and make the rest much faster.
  const double terms = pair.has_blank_windows ? (60 + a.taps / 256.0) : a.taps;
  return doubts * terms > 3 * cost && (!cancels(a, pair) || pair.rounds[kMagnitudes].is_wanted) &&
         Units::can_split(peak_of_x(pair)) && Units::can_split(w.sum);
}

}  // namespace pyconv::cuda::filter::fft
