// What `scatter` shares with the count of its work.
#pragma once

#include "cpu/conv/passes.h"

namespace pyconv::cpu::PYCONV_ISA::scatter {

// The taps with which some output may reach the input.
inline Range<int64_t> reaching_taps(const Axis& a) {
  const int64_t travel = (a.output - 1) * a.stride;
  return steps_inside(travel - a.before, a.dilation, a.kernel, a.input + travel);
}

// Whether the sums are planes. If not, their channels come last.
inline bool is_planar(const ConvProblem& p) {
  const Axis& width = p.window.width();
  const int64_t row = width.dilation == 1 ? width.kernel : 1, lanes = lanes_of(p.dtype);
  if (p.group_channels() < lanes) return row > p.group_channels() || p.group_channels() == 1;
  return row >= 2 * lanes && p.w_order == Order::kChannelsFirst;
}

}  // namespace pyconv::cpu::PYCONV_ISA::scatter
