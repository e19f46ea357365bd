// Forms a weight's gradient again from its own terms, if it came out NaN and zeros may be to blame.
//
// One term that is NaN ends the sum. The weights of a channel all search the same x for it, and
// those of a filter the same y, so each starts at a place of its own, and whichever finds one tells
// the others where.
#pragma once

#include "cuda/conv/settled_nan.cuh"
#include "cuda/conv/weight_terms.h"
#include "cuda/device/long_sum.cuh"

namespace pyconv::cuda {

// Where a channel of x, or of y, was last seen to make a term NaN. A reader looks for itself, so a
// hint that is stale, torn or from another call costs only time, and cannot change a result.
struct Hint {
  uint64_t sample, position;
};
inline constexpr int kHints = 2048;
static __device__ Hint x_hints[kHints], y_hints[kHints];

template <class T, class I>
class WeightRepair {
  static constexpr int kBatch = 8;

 public:
  // Of the element at `offset` in the weights.
  PYCONV_DEVICE WeightRepair(const WeightTerms<I>& a, I offset) : a_(a), offset_(offset) {
    I filter = offset, channel = a.channels_last ? a.group_channels.take(filter) : 0;
    tap_ = a.kernel.take(filter);
    if (!a.channels_last) channel = a.group_channels.take(filter);
    channel += a.group_filters.quotient(filter) * a.group_channels;
    x_ = static_cast<const T*>(a.x) + channel * a.x_strides.channel;
    y_ = static_cast<const T*>(a.y) + filter * a.y_strides.channel;
    x_hint_ = x_hints + channel % kHints, y_hint_ = y_hints + filter % kHints;
  }

  PYCONV_DEVICE Wide<T> compute() const {
    // Multiples of the golden ratio spread evenly.
    const I outputs = a_.outputs.volume(), batches = ceil_div<I>(outputs, kBatch);
    const double start = 0x1p-32 * (uint32_t(offset_) * 0x9e3779b9u) * a_.batch;
    int64_t n = start;
    I first = I((start - n) * batches) * kBatch;

    Wide<T> total = 0, run = 0;
#pragma unroll 1
    for (int64_t left = a_.batch * batches; left > 0; --left) {
      if (is_hinted()) return NAN;
      T x[kBatch], y[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const I input = first + i < outputs ? input_of(first + i) : -1;
        x[i] = input < 0 ? T{} : x_at(n, input), y[i] = input < 0 ? T{} : y_at(n, first + i);
      }
      I x_nan = -1, y_nan = -1;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        run += widen(x[i]) * widen(y[i]);
        if (!isnan(widen(x[i]) * widen(y[i]))) continue;
        if (!isfinite(widen(x[i]))) x_nan = first + i;
        if (!isfinite(widen(y[i]))) y_nan = first + i;
      }
      if (x_nan >= 0) x_hint_->sample = n, x_hint_->position = input_of(x_nan);
      if (y_nan >= 0) y_hint_->sample = n, y_hint_->position = y_nan;
      carry(total, run);
      if (isnan(total)) break;
      if ((first += kBatch) >= outputs) first = 0, n = n + 1 < a_.batch ? n + 1 : 0;
    }
    return total + run;
  }

 private:
  PYCONV_DEVICE T x_at(int64_t n, I input) const { return x_[a_.x_strides.at(n, 0, input)]; }
  PYCONV_DEVICE T y_at(int64_t n, I output) const { return y_[a_.y_strides.at(n, 0, output)]; }

  // What this tap of an output reads, or -1 if that is outside x.
  PYCONV_DEVICE I input_of(I output) const {
    const auto& [d, h, w] = a_.window;
    const Point<I> o = a_.outputs.split(output);
    const Point<I> i{d.source(o.d, tap_.d), h.source(o.h, tap_.h), w.source(o.w, tap_.w)};
    return a_.inputs.contains(i) ? a_.inputs.flat(i) : -1;
  }

  // The output whose tap reads the input, or -1 if there is none.
  PYCONV_DEVICE I output_of(I input) const {
    const auto on = [](const FastAxis<I>& axis, I i, I tap) {
      I output = i - axis.source(0, tap);
      return output >= 0 && axis.stride.take(output) == 0 ? output : -1;
    };
    const auto& [d, h, w] = a_.window;
    const Point<I> i = a_.inputs.split(input);
    const Point<I> o{on(d, i.d, tap_.d), on(h, i.h, tap_.h), on(w, i.w, tap_.w)};
    return a_.outputs.contains(o) ? a_.outputs.flat(o) : -1;
  }

  // Whether a hint points at a term of this sum that is NaN.
  PYCONV_DEVICE bool is_hinted() const {
    const Hint i{x_hint_->sample, x_hint_->position}, o{y_hint_->sample, y_hint_->position};
    const I output =
        i.sample < a_.batch && i.position < a_.inputs.volume() ? output_of(i.position) : -1;
    const I input =
        o.sample < a_.batch && o.position < a_.outputs.volume() ? input_of(o.position) : -1;
    const auto term = [&](int64_t n, I input, I output, bool exists) {
      return widen(exists ? x_at(n, input) : T{}) * widen(exists ? y_at(n, output) : T{});
    };
    return isnan(term(i.sample, i.position, output, output >= 0)) |
           isnan(term(o.sample, input, o.position, input >= 0));
  }

  const WeightTerms<I>& a_;
  const I offset_;
  Point<I> tap_;
  const T *x_, *y_;
  volatile Hint *x_hint_, *y_hint_;
};

}  // namespace pyconv::cuda
