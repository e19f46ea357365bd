// A kernel that knows a weight's partial sum to be NaN by one of its own terms says so in the NaN's
// payload. That spares the weight its repair (weight_repair.cuh). Arithmetic would lose the
// payload.
#pragma once

#include "cuda/device/ptx.cuh"

namespace pyconv::cuda {

inline constexpr uint32_t kSettledNan = 0x7fe00001;

PYCONV_DEVICE float settled_nan() { return __uint_as_float(kSettledNan); }

PYCONV_DEVICE bool is_settled(float sum) { return __float_as_uint(sum) == kSettledNan; }
PYCONV_DEVICE bool is_settled(double) { return false; }

}  // namespace pyconv::cuda
