// How much of each kind of work an algorithm does on a problem. costs.h puts a price on each kind.
//
// The counts are closed formulas that follow the algorithms' loops, but not their exact tiles. They
// link against nothing, so that benchmarks/fit_costs.py can compile them on their own.
#pragma once

#include <array>

#include "core/conv/problem.h"

namespace pyconv::cpu::PYCONV_ISA {

// The algorithms that are chosen by cost, in the order of the table.
enum class Method { kScatter, kDot, kDepthwise, kThin, kWinograd, kImplicitGemm };

enum WorkKind : int {
  kProducts,      // multiply-adds of whole vectors
  kBroadcasts,    // numbers that the microkernel loads for those
  kLoads,         // vectors that it loads from a stage
  kSplitLoads,    // the same from any address, and so from two cache lines
  kSums,          // vectors of sums that it writes
  kPoints,        // vectors that Winograd's transforms make or take
  kLeftOver,      // multiply-adds of single numbers
  kCopied,        // vectors that are copied in runs
  kTransposed,    // vectors that are transposed
  kSingles,       // elements that are copied one by one
  kLines,         // cache lines that they cross
  kWeights,       // vectors of packed weights that are read, or of their gradient that are added
  kStrayWeights,  // single weights, each from a cache line of its own, as a phase takes them
  kCalls,         // times that a stage or a product is set up
  kWorkKinds
};

using Work = std::array<double, kWorkKinds>;

Work work_of(Method, const ConvProblem&);

}  // namespace pyconv::cpu::PYCONV_ISA
