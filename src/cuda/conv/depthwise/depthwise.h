// When the depthwise algorithms stand aside.
#pragma once

#include "core/conv/problem.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {

// Null unless the implicit product is faster, although most of what it multiplies is zeros. That
// takes a large 16-bit layer that it need not pack, and few taps; a strided gradient may have more.
inline const char* reluctance_beside_tensor_cores(const ConvProblem& p) {
  const bool needs_no_packing = is_16_bit(p.dtype) && p.aligned && p.channels % 16 == 0 &&
                                p.filters == p.channels && p.x_order == Order::kChannelsLast &&
                                p.y_order == Order::kChannelsLast;
  const bool is_strided_gradient = p.window.width().stride > 1 && p.pass != Pass::kForward;
  const bool has_few_taps =
      p.window.taps() > 1 && p.window.taps() <= (is_strided_gradient ? 25 : 9);
  if (!needs_no_packing || !has_few_taps || 1.0 * p.batch * p.x_strides().outer < 1 << 22 ||
      kImplicitSm90.refusal(p) || kImplicitSm90.scratch_size(p) > p.scratch_limit) {
    return nullptr;
  }
  return "tensor cores are faster on a large 16-bit layer in channels-last memory";
}

}  // namespace pyconv::cuda
