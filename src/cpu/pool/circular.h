// Circular padding, for the tiled kernel.
//
// Where a brick has all of an axis, its windows simply list the taps at the other end. An axis that
// is cut into bricks is *unrolled* instead: its inputs and its outputs repeat without end, lap
// after lap, so a brick at an end is like any other, and only the copy into the tile has to wrap
// around.
#pragma once

#include "cpu/pool/pool.h"

namespace pyconv::cpu::PYCONV_ISA {

inline bool wraps(const PoolProblem& p, const Axis& axis) {
  return p.padding_mode == PaddingMode::kCircular && axis.before + axis.after > 0;
}

// Whether each window is whole and holds no element twice, and those of two laps do not mingle.
inline bool can_unroll(const Axis& axis) {
  const int64_t last = axis.source(axis.output - 1, 0);
  return axis.dilation == 1 && axis.kernel <= axis.input && axis.before < axis.kernel &&
         last < axis.input && last + axis.before <= axis.input &&
         last + axis.kernel <= axis.input + axis.after;
}

// How much further than a stride the first window of a lap is from the last of the lap before.
inline int64_t slip_of(const Axis& axis) { return axis.input - axis.output * axis.stride; }

inline int64_t unrolled_start(const Axis& axis, int64_t output) {
  return axis.source(output, 0) + floor_div(output, axis.output) * slip_of(axis);
}

// The first output whose window starts at `place` or later.
inline int64_t first_unrolled_output(const Axis& axis, int64_t place) {
  const int64_t lap = floor_div(place + axis.before - 1, axis.input);
  const int64_t output = ceil_div(place + axis.before - lap * axis.input, axis.stride);
  return lap * axis.output + std::min(output, axis.output);
}

// outputs_covering and inputs_read (pool.h), for a problem that may wrap.
inline Brick outputs_covering(const PoolProblem& p, const PoolTiling& tiling, const Brick& inputs) {
  Brick outputs = outputs_covering(p.window, inputs);
  for (int a = 0; a < kMaxAxes; ++a) {
    if (!tiling.unrolls[a]) continue;
    const Axis& axis = p.window.axes[a];
    outputs.origin[a] = first_unrolled_output(axis, inputs.origin[a] - axis.kernel + 1);
    outputs.size[a] =
        first_unrolled_output(axis, inputs.origin[a] + inputs.size[a]) - outputs.origin[a];
  }
  return outputs;
}

// If they are read `in_place`, all of an axis costs no more than a part.
inline Brick inputs_read(const PoolProblem& p, const PoolTiling& tiling, const Brick& outputs,
                         bool in_place) {
  Brick inputs = inputs_read(p.window, outputs);
  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = p.window.axes[a];
    if (tiling.unrolls[a] && !(in_place && axis.input < INT32_MAX / 2)) {
      const int64_t last = unrolled_start(axis, outputs.origin[a] + outputs.size[a] - 1);
      inputs.origin[a] = unrolled_start(axis, outputs.origin[a]);
      inputs.size[a] = last + axis.kernel - inputs.origin[a];
    } else if (wraps(p, axis)) {
      inputs.origin[a] = 0, inputs.size[a] = axis.input;
    }
  }
  return inputs;
}

inline bool is_inside(const Brick& brick, const Extents& whole) {
  for (int a = 0; a < kMaxAxes; ++a) {
    if (brick.origin[a] < 0 || brick.origin[a] + brick.size[a] > whole[a]) return false;
  }
  return true;
}

// Cuts a brick of an image that repeats where its laps end. Calls visit(part, at) with each part's
// place in the image, and in the brick.
template <int kAxis = 0, class Visit>
void for_each_lap(const Extents& whole, Brick brick, Visit visit, Extents at = {}) {
  if (is_inside(brick, whole)) return visit(brick, at);
  if constexpr (kAxis < kMaxAxes) {
    int64_t &origin = brick.origin[kAxis], &size = brick.size[kAxis];
    for (const int64_t total = size; at[kAxis] < total; at[kAxis] += size, origin += size) {
      origin = floor_mod(origin, whole[kAxis]);
      size = std::min(total - at[kAxis], whole[kAxis] - origin);
      for_each_lap<kAxis + 1>(whole, brick, visit, at);
    }
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
