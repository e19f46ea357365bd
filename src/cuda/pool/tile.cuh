// What the kernels that make a gradient tile by tile share.
#pragma once

#include "cuda/device/index.h"
#include "cuda/device/pack.cuh"

namespace pyconv::cuda {

// A box of (group of planes, place, pack), or of such boxes.
template <class I>
struct Tile {
  Divisor<I> packs;
  Box<I> places;
  I groups;

  struct Position {
    I pack;
    Point<I> place;
    I group;
  };

  PYCONV_INLINE I volume() const { return groups * places.volume() * packs; }
  PYCONV_DEVICE Position split(I index) const {
    const I pack = packs.take(index);
    const Point<I> place = places.take(index);
    return {pack, place, index};
  }
};

// Whether `index` is a pixel of the plane, and a tap of window o.
template <class I>
PYCONV_DEVICE bool is_tap_of(const FastWindow<I>& window, const Box<I>& plane, Point<I> o,
                             int64_t index) {
  const auto is_tap = [](const FastAxis<I>& axis, I o, I i) {
    I offset = i - axis.source(o, 0);
    return offset >= 0 && offset < axis.span &&
           (axis.dilation == 1 || axis.dilation.take(offset) == 0);
  };
  if (uint64_t(index) >= uint64_t(plane.volume())) return false;
  const Point<I> i = plane.split(index);
  return is_tap(window.d, o.d, i.d) & is_tap(window.h, o.h, i.h) & is_tap(window.w, o.w, i.w);
}

}  // namespace pyconv::cuda
