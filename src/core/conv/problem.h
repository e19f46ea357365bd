// One pass of a convolution, as the algorithms see it.
//
// With x (batch, channels, inputs), y (batch, filters, outputs) and w (filters, channels / groups,
// taps), and with f and c in the same group:
//
//   forward          y[n, f, o] = sum over c, t of  x[n, c, source(o, t)] * w[f, c, t]
//   backward-data    x[n, c, i] = sum over f, and o, t with source(o, t) = i, of
//                                                   y[n, f, o] * w[f, c, t]
//   backward-weight  w[f, c, t] = sum over n, o of  x[n, c, source(o, t)] * y[n, f, o]
//
// A transposed convolution is the backward-data pass, and its input gradient the forward pass.
// input.h says how x is read, and epilogue.h how the sums are written.
#pragma once

#include <functional>
#include <optional>

#include "core/conv/epilogue.h"
#include "core/conv/input.h"
#include "core/plan/context.h"
#include "core/tensor/window.h"

namespace pyconv {

enum class Pass : uint8_t { kForward, kBackwardData, kBackwardWeight };

// The element strides of a dense (outer, channel, position) tensor: of images, or of weights.
struct Strides {
  int64_t outer, channel, position;

  PYCONV_INLINE static Strides of(Order order, int64_t channels, int64_t positions) {
    return order == Order::kChannelsFirst ? Strides{channels * positions, positions, 1}
                                          : Strides{channels * positions, 1, channels};
  }
  PYCONV_INLINE int64_t at(int64_t o, int64_t c, int64_t p) const {
    return o * outer + c * channel + p * position;
  }
};

// The (outer, channel, position) of the element at `offset` in such a tensor.
PYCONV_INLINE Point<int64_t> locate(int64_t offset, Order order, int64_t channels,
                                    int64_t positions) {
  if (order == Order::kChannelsFirst) return unflatten(offset, channels, positions);
  const auto [outer, position, channel] = unflatten(offset, positions, channels);
  return {outer, channel, position};
}

// No size is zero, and every tensor is dense unless it has a pitch. Where a tensor is dense in both
// orders, it is said to have the order of the others.
struct ConvProblem {
  Pass pass;
  DType dtype;
  Device device;
  Window window;
  int64_t batch, groups, channels, filters;
  Order x_order, y_order, w_order;
  Input input;
  Epilogue epilogue;
  bool allow_tf32;
  // Of complex numbers: w is conjugated as it is read, or written. Backward-weight conjugates x.
  bool conjugates_w;
  bool aligned;  // x, y, w and any residual start on a multiple of 16 bytes
  // Of backward-weight: it also adds up each filter's y, for the bias gradient. See `fuses_dbias`.
  bool makes_dbias;
  size_t scratch_limit;
  // Of backward-weight: the pass that the same algorithm has just run on a problem otherwise equal,
  // whose scratch is still as it was left. The two may share a packed copy of the gradient.
  std::optional<Pass> preceded_by;
  // Zero, or else that of a channels-last image (core/tensor/pitch.h). See `takes_pitches`.
  int64_t x_pitch, y_pitch;
  // If not zero, it also makes the moments of its result, for this many samples. See
  // `moment_parts`.
  int64_t moment_samples;

  PYCONV_INLINE int64_t group_channels() const { return channels / groups; }
  PYCONV_INLINE int64_t group_filters() const { return filters / groups; }
  PYCONV_INLINE Strides x_strides() const {
    return Strides::of(x_order, x_pitch ? x_pitch : channels, window.inputs());
  }
  PYCONV_INLINE Strides y_strides() const {
    return Strides::of(y_order, y_pitch ? y_pitch : filters, window.outputs());
  }
  PYCONV_INLINE Strides w_strides() const {
    return Strides::of(w_order, group_channels(), window.taps());
  }
};

// The pass writes one of x, y and w, and reads the rest.
struct ConvData {
  void *x, *y, *w;
  EpilogueData epilogue;
  void* dbias;  // accumulated if w is
  void* moments;
};

using ConvRun = std::function<void(const ConvData&, const Context&)>;

// A row of a back end's table. The planner takes the first row that supports the problem, fits
// the scratch limit and prefers it; failing that, the first that supports it and fits. The last row
// supports everything with no scratch.
struct ConvAlgorithm {
  const char* name;
  // Null if the algorithm can run the problem, else the reason why not.
  const char* (*refusal)(const ConvProblem&);
  // Optional. Null if it is also a good choice, else the reason why not.
  const char* (*reluctance)(const ConvProblem&);
  // Optional. It should fit the problem's scratch limit if it can.
  size_t (*scratch_size)(const ConvProblem&);
  void (*run)(const ConvProblem&, const ConvData&, const Context&);
  // Whether x and y may differ in order. If not, the planner first converts one, within the limit.
  bool mixes_orders;
  // Whether it would pack any other x, so that a copy which is made anyway should be channels-last.
  bool prefers_channels_last;
  // If no algorithm that does can run a complex problem, the planner turns it into real ones.
  bool takes_complex;
  // Optional. Whether it takes the problem's input, or its epilogue, when that is not plain. If
  // not, the planner does that work in separate steps.
  bool (*fuses_input)(const ConvProblem&);
  bool (*fuses_epilogue)(const ConvProblem&);
  // In place of `run`, where choosing tiles takes as long as a launch: does that once, for a plan.
  ConvRun (*prepare)(const ConvProblem&);
  // Optional. Whether it can make the bias gradient too, of a problem that asks for that.
  bool (*fuses_dbias)(const ConvProblem&);
  // Optional. Whether it takes the problem's pitches. If not, the planner makes dense copies.
  bool (*takes_pitches)(const ConvProblem&);
  // Optional. In how many parts it would make the moments (core/norm/moments.h) that a problem asks
  // for; zero if it cannot.
  int64_t (*moment_parts)(const ConvProblem&);
};

}  // namespace pyconv
