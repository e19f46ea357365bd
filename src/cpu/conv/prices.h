// Nanoseconds for each kind of work, as benchmarks/fit_costs.py writes them. These are from one
// core of an AMD EPYC (Zen 5) with AVX-512.
#pragma once

#include "cpu/conv/work.h"

namespace pyconv::cpu::PYCONV_ISA {

inline constexpr Work kPrices{
    0.167,    // kProducts
    0.025,    // kBroadcasts
    0.122,    // kLoads
    0.125,    // kSplitLoads
    1.552,    // kSums
    3.270,    // kPoints
    0.683,    // kLeftOver
    0.721,    // kCopied
    1.433,    // kTransposed
    0.210,    // kSingles
    2.035,    // kLines
    1.942,    // kWeights
    0.330,    // kStrayWeights
    106.946,  // kCalls
};

}  // namespace pyconv::cpu::PYCONV_ISA
