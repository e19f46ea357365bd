// The cost model that chooses among the algorithms which add up terms. An algorithm's cost is its
// work (work.h) at one list of prices, which benchmarks/fit_costs.py fits to measured times.
#pragma once

#include "cpu/conv/work.h"

namespace pyconv::cpu::PYCONV_ISA {

// A row's `reluctance`: null unless a later row would be quicker. So the first that is willing is
// the quickest of all.
const char* reluctance_by_cost(Method, const ConvProblem&);

// Its nanoseconds on one thread, with a handicap for some.
double cost_of(Method, const ConvProblem&);

// The nanoseconds that the quickest of them would take, on one thread.
double least_cost(const ConvProblem&);

template <Method kMethod>
const char* by_cost(const ConvProblem& p) {
  return reluctance_by_cost(kMethod, p);
}

}  // namespace pyconv::cpu::PYCONV_ISA
