// Padding that takes part in a pooling, as a kernel's argument. All of it is run-time and uniform.
#pragma once

#include "core/pool/problem.h"
#include "cuda/conv/filled_axis.h"

namespace pyconv::cuda {

struct FilledPadding {
  bool has_value;
  FilledAxis d, h, w;
  double value;

  FilledPadding() = default;
  FilledPadding(const PoolProblem& p)
      : has_value(p.padding_value.has_value()),
        d(p.padding_mode, p.window.depth()),
        h(p.padding_mode, p.window.height()),
        w(p.padding_mode, p.window.width()),
        value(p.padding_value.value_or(0)) {}
};

}  // namespace pyconv::cuda
