// Storing the gradient of a padded image, for a kernel whose threads store their own sums. Its
// blocks are pixels.
#pragma once

#include "cuda/conv/margins.h"
#include "cuda/device/pack.cuh"

namespace pyconv::cuda {

// sum(j) is that of channel `channel + j`. More than one must be an aligned pack.
template <class T, int kSize = 1, class Sum>
PYCONV_DEVICE void store_padded(const Margins& m, int n, int channel, Point<int> at, Sum sum) {
  if (!m.inner.contains(at)) {
    Pack<Wide<T>, kSize>::of(sum).store(
        ptx::offset(static_cast<Wide<T>*>(m.sums.data), m.sums.offset(n, channel, m.index(at))));
  }
  if (!m.stored.contains(at)) return;
  T* const target =
      ptx::offset(static_cast<T*>(m.x.data), m.x.offset(n, channel, m.place_in_x(at)));
  const auto old = m.accumulate ? Pack<T, kSize>::load(target) : Pack<T, kSize>{};
  Pack<T, kSize>::rounded([&](int j) { return sum(j) + old[j]; }).store(target);
}

// The same for a strip of one channel, whose rows are `step` apart.
template <class T, int kCount>
PYCONV_DEVICE void store_padded_strip(const Margins& m, int n, int channel, Point<int> at, int step,
                                      const Wide<T> (&sums)[kCount]) {
  // Calls visit(r, first + r * pitch) for each row r that the blocks hold.
  const auto for_each_row = [&](const Margins::Blocks& blocks, auto* first, int pitch, auto visit) {
#pragma unroll
    for (int r = 0, h = at.h - blocks.begin.h; r < kCount; ++r, h += step) {
      if (unsigned(h) < unsigned(blocks.size.h)) visit(r, first);
      first = ptx::offset(first, pitch);
    }
  };
  if (m.stored.contains({at.d, m.stored.begin.h, at.w})) {
    T* const first =
        ptx::offset(static_cast<T*>(m.x.data), m.x.offset(n, channel, m.place_in_x(at)));
    const int pitch = step * m.size.w * m.x.position;
    m.accumulate
        ? for_each_row(m.stored, first, pitch, [&](int r, T* x) { put(x, sums[r], true); })
        : for_each_row(m.stored, first, pitch, [&](int r, T* x) { put(x, sums[r], false); });
  }

  // Beside the inner rows, a column's places in the margins are evenly spaced.
  Wide<T>* const plane =
      ptx::offset(static_cast<Wide<T>*>(m.sums.data), m.sums.offset(n, channel, 0));
  const auto place = [&](int h) { return m.index({at.d, h, at.w}) * m.sums.position; };
  const int top = m.inner.begin.h, bottom = top + m.inner.size.h;
  if (!m.inner.contains({at.d, top, at.w})) {
    const int first = place(top), pitch = m.inner.size.h > 1 ? place(top + 1) - first : 0;
    for_each_row(m.inner, ptx::offset(plane, first + (at.h - top) * pitch), step * pitch,
                 [&](int r, Wide<T>* target) { *target = sums[r]; });
  }
  if (at.h >= top && at.h + (kCount - 1) * step < bottom) return;
#pragma unroll
  for (int r = 0; r < kCount; ++r, at.h += step) {
    if (at.h < top || (at.h >= bottom && at.h < m.padded.h))
      *ptx::offset(plane, place(at.h)) = sums[r];
  }
}

}  // namespace pyconv::cuda
