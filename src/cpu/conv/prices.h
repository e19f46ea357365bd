// Nanoseconds for each kind of work, as benchmarks/fit_costs.py writes them. These are from one
// core of an AMD EPYC (Zen 5) with AVX-512.
#pragma once

#include "cpu/conv/work.h"

namespace pyconv::cpu::PYCONV_ISA {

inline constexpr Work kPrices{
    0.169,    // kProducts
    0.024,    // kBroadcasts
    0.123,    // kLoads
    0.126,    // kSplitLoads
    1.474,    // kSums
    3.339,    // kPoints
    0.679,    // kLeftOver
    0.764,    // kCopied
    1.476,    // kTransposed
    0.218,    // kSingles
    1.985,    // kLines
    1.729,    // kWeights
    0.263,    // kStrayWeights
    114.749,  // kCalls
};

}  // namespace pyconv::cpu::PYCONV_ISA
