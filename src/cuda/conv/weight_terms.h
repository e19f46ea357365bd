// Where the terms of a weight gradient's sums are, as a kernel's argument. weight_repair.cuh reads
// them.
#pragma once

#include <algorithm>

#include "core/conv/problem.h"
#include "cuda/device/index.h"

namespace pyconv::cuda {

// Whether some tap falls outside x, where kernels put a zero.
inline bool overhangs(const Window& window) {
  return std::ranges::any_of(window.axes, [](const Axis& a) {
    return a.source(0, 0) < 0 || a.source(a.output - 1, a.kernel - 1) >= a.input;
  });
}

// I counts the weights, and the positions of a sample.
template <class I>
struct WeightTerms {
  const void *x, *y;  // null if the sums need no repair
  Strides x_strides, y_strides;
  int64_t batch;
  FastWindow<I> window;
  Box<I> inputs, outputs, kernel;
  Divisor<I> group_channels, group_filters;
  bool channels_last;  // the weights

  WeightTerms() = default;
  WeightTerms(const ConvProblem& p, const ConvData& data)
      : x(data.x),
        y(data.y),
        x_strides(p.x_strides()),
        y_strides(p.y_strides()),
        batch(p.batch),
        window(p.window),
        inputs(box_of<I>(p.window, &Axis::input)),
        outputs(box_of<I>(p.window, &Axis::output)),
        kernel(box_of<I>(p.window, &Axis::kernel)),
        group_channels(p.group_channels()),
        group_filters(p.group_filters()),
        channels_last(p.w_order == Order::kChannelsLast) {}
};

}  // namespace pyconv::cuda
