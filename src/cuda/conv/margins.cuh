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

}  // namespace pyconv::cuda
