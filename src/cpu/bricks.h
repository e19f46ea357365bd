// Images, and the bricks into which pooling and patches cut them.
#pragma once

#include <algorithm>
#include <array>

#include "core/tensor/window.h"
#include "cpu/strided.h"

namespace pyconv::cpu::PYCONV_ISA {

using Extents = std::array<int64_t, kMaxAxes>;  // depth, height, width

PYCONV_INLINE int64_t volume(const Extents& size) { return size[0] * size[1] * size[2]; }

PYCONV_INLINE Extents extents(const Window& window, int64_t Axis::* member) {
  return {window.depth().*member, window.height().*member, window.width().*member};
}

struct Brick {
  Extents origin, size;
  bool operator==(const Brick&) const = default;
};

// A volume cut into bricks of size `step`, or less at the far sides.
class Bricks {
 public:
  Bricks(const Extents& whole, const Extents& step) : whole_(whole), step_(step) {
    for (int a = 0; a < kMaxAxes; ++a) counts_[a] = ceil_div(whole[a], step[a]);
  }
  int64_t count() const { return volume(counts_); }
  Brick operator[](int64_t index) const {
    Brick brick;
    for (int a = kMaxAxes - 1; a >= 0; index /= counts_[a--]) {
      brick.origin[a] = index % counts_[a] * step_[a];
      brick.size[a] = std::min(step_[a], whole_[a] - brick.origin[a]);
    }
    return brick;
  }

 private:
  Extents whole_, step_, counts_;
};

// The size of bricks that are contiguous in `whole`, about equal, and hold at most `limit` pixels.
inline Extents contiguous_step(const Extents& whole, int64_t limit) {
  Extents step;
  for (int a = kMaxAxes - 1; a >= 0; limit /= whole[a--]) {
    step[a] = ceil_div(whole[a], ceil_div(whole[a], std::max<int64_t>(limit, 1)));
  }
  return step;
}

// The axis with only the inputs, or only the outputs, in [origin, origin + size), counted from 0.
PYCONV_INLINE Axis crop_inputs(Axis axis, int64_t origin, int64_t size) {
  axis.before += origin;
  axis.after += axis.input - origin - size;
  axis.input = size;
  return axis;
}

PYCONV_INLINE Axis crop_outputs(Axis axis, int64_t origin, int64_t size) {
  axis.before -= origin * axis.stride;
  axis.output = size;
  return axis;
}

// Some channels of one image, or of a brick of it.
template <class T>
struct BrickView {
  T* data;
  Extents strides;
  int64_t channel_stride;

  static BrickView dense(T* data, const Extents& size, int64_t channels, Order order) {
    const int64_t pixel = order == Order::kChannelsLast ? channels : 1;
    return {data,
            {size[1] * size[2] * pixel, size[2] * pixel, pixel},
            order == Order::kChannelsLast ? 1 : volume(size)};
  }
  PYCONV_INLINE int64_t offset(const Extents& pixel) const {
    return pixel[0] * strides[0] + pixel[1] * strides[1] + pixel[2] * strides[2];
  }
  PYCONV_INLINE BrickView at(const Extents& pixel, int64_t channel = 0) const {
    return {data + offset(pixel) + channel * channel_stride, strides, channel_stride};
  }
};

// The views' strides count elements of the copier's types.
template <class From, class To>
void copy_brick(const Copier& copy, const BrickView<From>& from, const BrickView<To>& to,
                const Extents& size, int64_t channels) {
  const auto loop = [&](int a) { return Loop{size[a], from.strides[a], to.strides[a]}; };
  const Loop across{channels, from.channel_stride, to.channel_stride};
  if (from.channel_stride == 1 || to.channel_stride == 1) {
    copy(from.data, to.data, {loop(0), loop(1), loop(2), across});
  } else {
    copy(from.data, to.data, {across, loop(0), loop(1), loop(2)});
  }
}

template <class From, class To>
void copy_brick(const BrickView<From>& from, const BrickView<To>& to, const Extents& size,
                int64_t channels, bool add = false) {
  copy_brick(Copier::of<std::remove_const_t<From>, To>(add), from, to, size, channels);
}

template <class T>
void zero_brick(const BrickView<T>& to, const Extents& size, int64_t channels) {
  copy_brick(BrickView<const T>{&kZero<T>, {}, 0}, to, size, channels);
}

}  // namespace pyconv::cpu::PYCONV_ISA
