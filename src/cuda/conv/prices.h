// Nanoseconds for each kind of work, as benchmarks/fit_costs.py writes them. These are from an
// H100.
#pragma once

#include "cuda/conv/work.h"

namespace pyconv::cuda {

inline constexpr Work kPrices{
    3545.399,  // kLaunches
    1747.496,  // kSmallLaunches
    0.526,     // kMemory
    1.383,     // kFftTime
    2672.468,  // kBandedSteps
    4024.324,  // kBandedWeightSteps
    157.934,   // kBandedRows
    825.636,  // kBandedChain
    0.077,     // kDiagonalTaps
    0.107,     // kDiagonalWeightTaps
    1.790,     // kDiagonalPixels
    31.442,    // kDiagonalChain
    2.889,     // kChannelwisePixels
    0.863,     // kSignalTaps
    1.213,     // kSignalWeightTaps
    0.513,     // kSignalLines
    221.192,   // kSignalChain
    0.126,     // kHaloTaps
    0.267,     // kHaloWeightTaps
    2.281,     // kHaloStaged
    4.535,     // kHaloStrays
    360.947,   // kHaloBlocks
    34.449,    // kHaloChain
    26.484,    // kStencilSlides
    47.813,    // kStencilWeightSlides
    29.067,    // kStencilStrips
    0.045,     // kStencilSectors
    3.545,     // kStencilSkips
    173.805,   // kStencilChain
    9.103,     // kThinSteps
    21.663,    // kThinWeightSteps
    10.959,     // kThinTaps
    0.131,     // kThinLines
    0.410,     // kThinStrays
    54.380,    // kThinWarps
    0.549,     // kThinSectors
    268.205,   // kThinChain
    2912.552,  // kHopperLaunches
    0.475,     // kHopperCycles
    0.461,     // kHopperWeightCycles
    0.755,     // kPortableCycles
    99.937,   // kPortableSteps
    108.890,   // kPortableWeightSteps
    92.730,    // kPortableNarrowSteps
    647.596,   // kPortableTiles
    0.589,     // kPortableChain
    0.371,     // kHidden
    1.087,     // kTransposed
    1.148,     // kGathered
    0.532,     // kPackedWeights
    0.419,     // kUnpackedWeights
    0.023,     // kSingleResults
    0.036,     // kScattered
    0.351,     // kScatteredFar
    0.198,     // kScatteredGroups
    4817.814,  // kCublasCalls
    0.520,     // kCublasCycles
    0.585,     // kCublasHidden
    2.373,     // kCublasRagged
    0.184,     // kCublasRaggedBytes
    310.745,   // kCublasTiles
    0.725,     // kCublasChain
    8.046,     // kCublasSlowChain
    0.455,     // kColumnPacks
    0.450,     // kColumnElements
    0.460,     // kFolded
    0.103,     // kFoldedResults
    0.137,     // kFoldSteps
};

}  // namespace pyconv::cuda
