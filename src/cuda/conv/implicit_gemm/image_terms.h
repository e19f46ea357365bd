// Where the terms of a forward or backward-data sum are, as a kernel's argument. repair.cuh reads
// them.
#pragma once

#include "core/conv/problem.h"
#include "cuda/conv/load.h"
#include "cuda/conv/taps.h"

namespace pyconv::cuda::implicit {

// What can make a sum NaN though none of its terms is.
enum class Hazard : uint8_t {
  kNone,
  kWeights,  // one that is not finite meets the zeros around the image
  kEither,   // so does a pixel meet zero weights; or 3xTF32 splits an infinity
};

// Along one axis, the terms of a sum are evenly spaced in the padded source image and in the
// weights.
class AxisTerms {
 public:
  struct Run {
    int position, weight, count;  // `weight` is an offset
  };

  AxisTerms() = default;
  AxisTerms(const Axis& axis, bool forward, PaddingMode mode, int64_t source_stride,
            int64_t tap_stride)
      : forward_(forward),
        repeats_(mode != PaddingMode::kConstant),
        padding_(mode, axis.input),
        axis_(axis),
        phases_(axis),
        length_(forward ? axis.input : axis.output),
        source_stride_(source_stride),
        tap_stride_(tap_stride),
        spacing_(forward ? axis.dilation : phases_.spacing()),
        tap_step_(forward ? 1 : -phases_.period()) {}

  // Of the result's position i.
  PYCONV_INLINE Run run(int i) const {
    const TapRun all = forward_ ? TapRun{axis_.source(i, 0), 0, axis_.kernel} : phases_.readers(i);
    const Range<int> inside =
        repeats_ ? Range<int>{0, all.count} : spacing_.steps_inside(all.source, all.count, length_);
    return {all.source + inside.begin * spacing_,
            (all.tap + inside.begin * tap_step_) * tap_stride_, inside.size()};
  }
  // The offset of a run's term t.
  PYCONV_INLINE int source(const Run& run, int t) const {
    return padding_.source(run.position + t * spacing_) * source_stride_;
  }
  PYCONV_INLINE int weight_step() const { return tap_step_ * tap_stride_; }

 private:
  bool forward_, repeats_;
  PaddedAxis padding_;
  FastAxis<int> axis_;
  TapAxis phases_;
  int length_, source_stride_, tap_stride_;
  Divisor<int> spacing_;
  int tap_step_;
};

struct ImageTerms {
  const void *source, *weights;  // the source from the first sample of a piece
  int first;                     // where the piece starts in that sample of the result

  AxisTerms d, h, w;
  // Of the result.
  Box<int> size;
  Divisor<int> channels, group_channels;
  bool channels_last;
  // Of the source. A group has `depth` channels, which may make `packs` aligned packs.
  Divisor<int> depth, packs;
  bool in_packs;
  int sample_stride, channel_stride;
  // Of the weights: for the group, the result's channel and the source's.
  int group_step, column_step, depth_step;

  ImageTerms() = default;
  explicit ImageTerms(const ConvProblem& p) {
    const bool forward = p.pass == Pass::kForward;
    const Strides from = forward ? p.x_strides() : p.y_strides(), by = p.w_strides();
    int64_t source_stride = from.position, tap_stride = by.position;
    for (int i = kMaxAxes; AxisTerms* terms : {&w, &h, &d}) {
      const Axis& axis = p.window.axes[--i];
      *terms = {axis, forward, p.input.padding.mode, source_stride, tap_stride};
      source_stride *= forward ? axis.input : axis.output;
      tap_stride *= axis.kernel;
    }
    size = box_of<int>(p.window, forward ? &Axis::output : &Axis::input);
    channels = forward ? p.filters : p.channels;
    group_channels = channels / p.groups;
    if (const int64_t pitch = forward ? p.y_pitch : p.x_pitch) channels = pitch;
    channels_last = (forward ? p.y_order : p.x_order) == Order::kChannelsLast;
    depth = forward ? p.group_channels() : p.group_filters();
    packs = ceil_div<int64_t>(depth * size_of(p.dtype), 16);
    in_packs = p.aligned && from.channel == 1 && depth * size_of(p.dtype) % 16 == 0;
    sample_stride = from.outer, channel_stride = from.channel;
    group_step = p.group_filters() * by.outer;
    column_step = forward ? by.outer : by.channel;
    depth_step = forward ? by.channel : by.outer;
  }

  struct Place {
    int sample, channel;
    Point<int> at;
  };
  // Of the result's element at `offset` in a piece.
  PYCONV_INLINE Place locate(int offset) const {
    int n = first + offset, channel = channels_last ? channels.take(n) : 0;
    const Point<int> at = size.take(n);
    if (!channels_last) channel = channels.take(n);
    return {n, channel, at};
  }
};

}  // namespace pyconv::cuda::implicit
