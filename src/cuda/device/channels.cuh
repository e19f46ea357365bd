// Pooling and patches do the same thing to every channel of every sample, so a thread works out
// its indices once and applies them to a pack of channels.
//
// Images are seen as (planes, pixels, inner): a plane is one channel and `inner` is 1 in
// channels-first memory; a plane is one sample and `inner` is the channels in channels-last. A pack
// is contiguous along `inner` where that is a whole number of aligned packs. Otherwise it takes one
// element from each of several planes, or from each part of a pixel if the planes are few, and
// neighbouring threads keep the accesses coalesced.
#pragma once

#include "cuda/device/index.h"
#include "cuda/device/pack.cuh"

namespace pyconv::cuda {

// The compile-time choices of such a kernel.
template <class Element, class Index, bool kIsContiguous>
struct Packing {
  using T = Element;
  using I = Index;
  static constexpr bool kContiguous = kIsContiguous;
  static constexpr int kSize = kContiguous ? kPackSize<T> : std::max(kPackSize<T>, 4);
};

// A thread's pack of channels in one tensor.
template <class P, class T>
struct Cursor {
  using I = typename P::I;
  using Values = Pack<std::remove_const_t<T>, P::kSize>;

  T* origin;
  I pixel_stride, step;  // step: from one element of the pack to the next
  int count;             // of elements that exist

  PYCONV_DEVICE Values load(I pixel) const {
    const T* source = ptx::offset(origin, pixel * pixel_stride);
    if constexpr (P::kContiguous) return Values::load(source);
    return Values::of([&](int j) { return *ptx::offset(source, j < count ? j * step : 0); });
  }
  PYCONV_DEVICE void store(I pixel, const Values& values) const {
    T* target = ptx::offset(origin, pixel * pixel_stride);
    if constexpr (P::kContiguous) {
      values.store(target);
    } else {
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) {
        if (j < count) *ptx::offset(target, j * step) = values.element(j);
      }
    }
  }
};

// How the channels of a batch are divided into packs.
template <class P>
struct Channels {
  using I = typename P::I;
  I planes, inner;
  bool within_pixel;  // a pack's elements
  Divisor<I> packs;   // across one pixel
  I groups;           // of planes that share packs

  Channels(int64_t batch, int64_t channels, Order order)
      : planes(order == Order::kChannelsLast ? batch : batch * channels),
        inner(order == Order::kChannelsLast ? channels : 1),
        within_pixel(P::kContiguous || (inner >= 8 * P::kSize &&
                                        4 * round_up(planes, P::kSize) > 5 * int64_t{planes})),
        packs(within_pixel ? ceil_div(inner, P::kSize) : inner),
        groups(within_pixel ? planes : ceil_div(planes, P::kSize)) {}

  template <class T>
  PYCONV_DEVICE Cursor<P, T> cursor(T* data, I pixels, I group, I pack) const {
    const I plane_size = pixels * inner;
    if constexpr (P::kContiguous) return {data + (group * plane_size + pack * P::kSize), inner};
    // A pixel has at least as many packs as a pack has elements, so only the last can be missing.
    const I plane = within_pixel ? group : group * P::kSize;
    const I left =
        within_pixel ? P::kSize - (pack + (P::kSize - 1) * packs >= inner) : planes - plane;
    return {data + (plane * plane_size + pack), inner, within_pixel ? I(packs) : plane_size,
            int(left < P::kSize ? left : P::kSize)};
  }
};

// Calls body.operator()<Packing>() with the best packing for images of type T.
template <class T, class Body>
void with_packing(bool fits_int, bool contiguous, Body body) {
  if (!fits_int) return body.template operator()<Packing<T, int64_t, false>>();
  if (contiguous) return body.template operator()<Packing<T, int, true>>();
  body.template operator()<Packing<T, int, false>>();
}

}  // namespace pyconv::cuda
