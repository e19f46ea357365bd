// Some of the channels of a channels-last image, such as one part of a concatenation.
#pragma once

#include "core/tensor/layout.h"

namespace pyconv {

// The elements from one pixel to the next, if the layout is row-major but for a gap after each
// pixel. Otherwise, or if the gap is empty, zero. A pixel is the axes from `first_inner` on.
inline int64_t pitch_of(const Layout& layout, int first_inner) {
  int64_t stride = 1, pitch = 0;
  bool is_outer = false;
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    if (layout.shape[axis] == 1) continue;
    if (axis < first_inner && !is_outer) {
      if (stride == 1 || layout.strides[axis] <= stride) return 0;
      stride = pitch = layout.strides[axis], is_outer = true;
    }
    if (layout.strides[axis] != stride) return 0;
    stride *= layout.shape[axis];
  }
  return pitch;
}

}  // namespace pyconv
