// The strips of `halo` and `stencil` run down the height, so they take a lone axis for that.
#pragma once

#include <utility>

#include "core/tensor/window.h"

namespace pyconv::cuda {

inline Window upright(Window window) {
  auto& [d, h, w] = window.axes;
  if (h.input == 1 && h.is_identity()) std::swap(h, w);
  return window;
}

}  // namespace pyconv::cuda
