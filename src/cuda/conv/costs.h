// The cost model that chooses a convolution's algorithm. An algorithm's cost is its work (work.h)
// at one list of prices, which benchmarks/fit_costs.py fits to measured times.
#pragma once

#include "core/conv/problem.h"

namespace pyconv::cuda {

// A row's `reluctance`: null unless a later row would be quicker. So the first that is willing is
// the quickest of all.
const char* reluctance_by_cost(const ConvAlgorithm&, const ConvProblem&);

template <const ConvAlgorithm& kRow>
const char* by_cost(const ConvProblem& p) {
  return reluctance_by_cost(kRow, p);
}

}  // namespace pyconv::cuda
