// A convolution can leave partial statistics of its result, so that a batch, group or instance norm
// of it reads it once. They are a dense float32 array (parts, samples, channels, 4), with one
// sample for a batch norm. Each part covers some pixels, of which there may be none, and holds
// their count; their mean; what that lost in rounding; and the sum of the squared distances from
// it. An array with no parts says that the convolution's algorithm made none.
#pragma once

#include "core/tensor/layout.h"

namespace pyconv {

// They are of the values times this, so that no sum overflows unless the variance does.
inline constexpr float kMomentScale = 0x1p-18f;

inline Layout moments_layout(int64_t parts, int64_t samples, int64_t channels) {
  return Layout::dense(DType::kFloat32, {parts, samples, channels, 4});
}

}  // namespace pyconv
