// A census with no transform, for kernels whose taps all count. A window is then a box, and the
// greatest class in a box (guard.cuh) comes from shifts of two bits for each point.
#pragma once

#include "cuda/device/ptx.cuh"
#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

PYCONV_DEVICE Classes classes_of_lanes(int own) {
  return {__ballot_sync(~0u, own & 1), __ballot_sync(~0u, own & 2)};
}

PYCONV_DEVICE int class_at(Classes classes, int point) {
  return (classes.low >> point & 1) | (classes.high >> point & 1) << 1;
}

// Of the 32 points from this one on. What lies past the last word is in no result's window.
PYCONV_DEVICE PairClasses classes_from(const Arguments& a, const PairClasses* words,
                                       unsigned point) {
  const unsigned last = (1 << (a.levels - 5)) - 1;
  PairClasses first = words[min(point / 32, last)];
  const PairClasses next = words[min(point / 32 + 1, last)];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    first.parts[i] = {__funnelshift_r(first.parts[i].low, next.parts[i].low, point),
                      __funnelshift_r(first.parts[i].high, next.parts[i].high, point)};
  }
  return first;
}

// Point by point.
PYCONV_DEVICE Classes greater(Classes a, Classes b) {
  return {(a.low & (a.high | ~b.high)) | (b.low & (b.high | ~a.high)), a.high | b.high};
}

// One word of the result.
PYCONV_DEVICE PairClasses widened(const Arguments& a, const PairClasses* words, int word,
                                  Widening by) {
  PairClasses all = words[word];
#pragma unroll 5
  for (int turn = 1; turn < by.count; ++turn) {
    const PairClasses more = classes_from(a, words, 32u * word + min(turn * by.spacing, by.last));
    all = {greater(all.parts[0], more.parts[0]), greater(all.parts[1], more.parts[1])};
  }
  return all;
}

}  // namespace pyconv::cuda::filter::fft
