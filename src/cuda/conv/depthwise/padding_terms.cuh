// How a main kernel reads the sums of padding_terms.h.
#pragma once

#include "cuda/conv/depthwise/padding_terms.h"
#include "cuda/device/pack.cuh"

namespace pyconv::cuda {

// Adds to the sums of an aligned pack of channels, of a pixel in an image with no depth.
template <int kSize, class W>
PYCONV_DEVICE void add_padding_terms(const PaddingTerms& t, int n, int channel, int row, int column,
                                     bool exists, W* sums) {
  const int h = t.h.number(row), w = t.w.number(column);
  using Terms = Pack<W, kSize>;
  const int place = h < 0 ? t.in_columns(0, row, w) : t.in_rows(0, h, column);
  const Terms terms = !exists || (h & w) < 0
                          ? Terms{}
                          : Terms::load(ptx::offset(static_cast<const W*>(t.sums),
                                                    n * t.sample + channel + place * t.position));
#pragma unroll
  for (int j = 0; j < kSize; ++j) sums[j] += terms[j];
}

// Replaces the zeros that a strip of one channel starts from. Its rows are `step` apart.
template <class W, int kCount>
PYCONV_DEVICE void start_from_padding_terms(const PaddingTerms& t, int n, int channel,
                                            Point<int> at, int step, W (&sums)[kCount]) {
  const W* const plane =
      ptx::offset(static_cast<const W*>(t.sums), n * t.sample + channel * t.channel);
  const int d = t.d.number(at.d), w = t.w.number(at.w);
  if ((d & w) >= 0) {
    const W* source = ptx::offset(
        plane, (w < 0 ? t.in_layers(d, at.h, at.w) : t.in_columns(at.d, at.h, w)) * t.position);
    const int pitch = step * (w < 0 ? t.size.w : t.w.count()) * t.position, rows = t.size.h - at.h;
#pragma unroll
    for (int r = 0; r < kCount; ++r, source = ptx::offset(source, pitch)) {
      if (r * step < rows) sums[r] = *source;
    }
  }
#pragma unroll
  for (const Range<int>& end : t.h.ranges) {
#pragma unroll 1
    for (int row = max(end.begin, at.h); row < min(end.end, at.h + kCount * step); ++row) {
      const W sum = *ptx::offset(plane, t.in_rows(at.d, t.h.number(row), at.w) * t.position);
#pragma unroll
      for (int r = 0; r < kCount; ++r) sums[r] = row - at.h == r * step ? sum : sums[r];
    }
  }
}

}  // namespace pyconv::cuda
