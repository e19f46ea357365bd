// What the direct algorithm does for another.
#pragma once

#include "core/conv/problem.h"

namespace pyconv::cuda {

// Some results of a forward pass with a plain epilogue.
struct ForwardPart {
  Range<int64_t> samples, filters, outputs;
  const void* old;  // if the pass accumulates, a dense copy of what they held before
};

// Makes again those that are NaN and whose filter has a weight that is not finite.
void repair_forward(const ConvProblem&, const ConvData&, const ForwardPart&, const Context&);

// Makes again the weights that are NaN, of each filter whose y is not finite. They must not have
// been accumulated.
void repair_weights(const ConvProblem&, const ConvData&, const Context&);

}  // namespace pyconv::cuda
