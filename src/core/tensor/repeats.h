// Which pixels the windows of an axis find in its padding.
#pragma once

#include <algorithm>

#include "core/tensor/padding.h"
#include "core/tensor/window.h"

namespace pyconv {

// How much of the padding after the axis a window reads.
inline int64_t padding_after(const Axis& axis) {
  const int64_t end = axis.source(axis.output - 1, 0) + axis.span();
  return std::clamp<int64_t>(end - axis.input, 0, axis.after);
}

// Whether each window holds every element that its padding repeats. With `in_order`, it must also
// meet them in the same order, so that the same one of equal maxima wins.
inline bool repeats_own_elements(const Axis& axis, PaddingMode mode, bool in_order) {
  const int64_t last = axis.source(axis.output - 1, 0);
  const int64_t after = padding_after(axis);
  if (axis.before == 0 && after == 0) return true;
  if (axis.dilation > 1 || mode == PaddingMode::kConstant || mode == PaddingMode::kCircular) {
    return false;
  }
  // How far from each end of the axis the repeated elements lie.
  const auto depth = [&](int64_t width) {
    return mode == PaddingMode::kReplicate ? 0 : width - (mode == PaddingMode::kSymmetric);
  };
  const int64_t first_depth = depth(axis.before), last_depth = depth(after);
  if (in_order && std::max(first_depth, last_depth) > 0) return false;
  return first_depth < axis.kernel - axis.before && last_depth < axis.input - last;
}

}  // namespace pyconv
