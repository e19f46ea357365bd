// The border of y: the outputs with a tap that falls on zero padding. A NaN there spoils that tap's
// sum in a weight gradient, although it is no term of it.
//
// So a block whose sums hold a NaN makes its tile again. Its transform warps take the NaN out of
// the border, and note their filter and their class in a table. Outputs are of one class if the
// same taps fall inside x. At the end, the table tells which sums have such a NaN as a term. Those
// and any others that are still NaN are then settled (settled_nan.cuh), unless the block has met a
// number that could have spoilt them too.
#pragma once

#include "cuda/conv/implicit_gemm/lowering.h"

namespace pyconv::cuda::implicit {

class BorderAxis {
 public:
  BorderAxis() = default;
  BorderAxis(const Axis& axis) : axis_(axis), first_(0) { first_ = class_of(0); }

  // Classes rise with the output.
  PYCONV_INLINE int class_of(int output) const {
    return taps_after(output) - taps_before(output) - first_;
  }
  PYCONV_INLINE bool is_inner(int output) const {
    return (taps_before(output) | taps_after(output)) == 0;
  }
  // Those in which the tap falls inside x.
  PYCONV_INLINE Range<int> classes_with(int tap) const {
    const Range<int> outputs =
        axis_.stride.steps_inside(axis_.source(0, tap), axis_.output, axis_.input);
    if (outputs.size() == 0) return {0, 0};
    return {class_of(outputs.begin), class_of(outputs.end - 1) + 1};
  }
  int classes() const { return class_of(axis_.output - 1) + 1; }

 private:
  // Of an output: how many fall before x, and after it, if there were enough.
  PYCONV_INLINE int taps_before(int output) const { return taps_over(-axis_.source(output, 0)); }
  PYCONV_INLINE int taps_after(int output) const {
    return taps_over(axis_.source(output, 0) + axis_.span - axis_.input);
  }
  PYCONV_INLINE int taps_over(int gap) const {
    return axis_.dilation.quotient(std::max(gap, 0) + axis_.dilation - 1);
  }

  FastAxis<int> axis_;
  int first_;
};

struct Border {
  // Of the table in shared memory. It has a bit for each class and each filter of a tile, and a
  // last word that is set if there are doubts. No tile is made again if it has no words.
  int offset, words;
  bool is_ragged;  // which leaves all NaN in doubt
  BorderAxis d, h, w;
  Point<int> classes;
  // The digits of an element of the patch.
  Box<int> lowered_kernel;
  Divisor<int> channels;
  SpaceToDepth depth_map;

  Border() = default;
  // `window` is from before the lowering.
  Border(const Window& window, const SpaceToDepth& depth_map, const Product& p)
      : d(window.depth()),
        h(window.height()),
        w(window.width()),
        classes{d.classes(), h.classes(), w.classes()},
        lowered_kernel(box_of<int>(p.window, &Axis::kernel)),
        channels(p.channels),
        depth_map(depth_map) {}

  PYCONV_INLINE int number(int d, int h, int w) const {
    return (d * classes.h + h) * classes.w + w;
  }
  // -1 for an output that is not on the border.
  PYCONV_INLINE int class_of(Point<int> o) const {
    if (d.is_inner(o.d) & h.is_inner(o.h) & w.is_inner(o.w)) return -1;
    return number(d.class_of(o.d), h.class_of(o.h), w.class_of(o.w));
  }
  PYCONV_INLINE Point<int> tap_of(int element) const {
    const Point<int> phase = depth_map.split(channels.take(element)).phase;
    const Point<int> t = lowered_kernel.split(element);
    const Box<int>& step = depth_map.phases;
    return {t.d * step.d + phase.d, t.h * step.h + phase.h, t.w * step.w + phase.w};
  }
};

}  // namespace pyconv::cuda::implicit
