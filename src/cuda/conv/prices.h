// Nanoseconds for each kind of work on an H100, as benchmarks/fit_costs.py writes them.
#pragma once

#include "cuda/conv/work.h"

namespace pyconv::cuda {

inline constexpr Work kPrices{
    3561.163,  // kLaunches
    1730.930,  // kSmallLaunches
    0.530,     // kMemory
    1.382,     // kFftTime
    2667.156,  // kBandedSteps
    4015.682,  // kBandedWeightSteps
    157.547,   // kBandedRows
    827.643,   // kBandedChain
    0.077,     // kDiagonalTaps
    0.106,     // kDiagonalWeightTaps
    1.783,     // kDiagonalPixels
    31.419,    // kDiagonalChain
    2.815,     // kChannelwisePixels
    0.860,     // kSignalTaps
    1.208,     // kSignalWeightTaps
    0.512,     // kSignalLines
    220.662,   // kSignalChain
    0.126,     // kHaloTaps
    0.267,     // kHaloWeightTaps
    2.266,     // kHaloStaged
    4.521,     // kHaloStrays
    360.246,   // kHaloBlocks
    34.483,    // kHaloChain
    26.433,    // kStencilSlides
    47.702,    // kStencilWeightSlides
    28.909,    // kStencilStrips
    0.045,     // kStencilSectors
    3.543,     // kStencilSkips
    174.336,   // kStencilChain
    9.074,     // kThinSteps
    21.652,    // kThinWeightSteps
    10.956,    // kThinTaps
    0.131,     // kThinLines
    0.410,     // kThinStrays
    54.502,    // kThinWarps
    0.549,     // kThinSectors
    268.999,   // kThinChain
    2885.260,  // kHopperLaunches
    0.476,     // kHopperCycles
    0.461,     // kHopperWeightCycles
    0.757,     // kPortableCycles
    99.213,    // kPortableSteps
    107.737,   // kPortableWeightSteps
    92.926,    // kPortableNarrowSteps
    642.966,   // kPortableTiles
    0.587,     // kPortableChain
    0.366,     // kHidden
    1.086,     // kTransposed
    1.150,     // kGathered
    0.529,     // kPackedWeights
    0.422,     // kUnpackedWeights
    0.023,     // kSingleResults
    0.035,     // kScattered
    0.351,     // kScatteredFar
    0.199,     // kScatteredGroups
    3953.346,  // kCublasCalls
    5228.823,  // kCublasSlowCalls
    0.520,     // kCublasCycles
    0.569,     // kCublasHidden
    2.407,     // kCublasRagged
    0.164,     // kCublasRaggedBytes
    317.271,   // kCublasTiles
    1.227,     // kCublasChain
    7.216,     // kCublasSlowChain
    0.465,     // kColumnPacks
    0.455,     // kColumnElements
    0.470,     // kFolded
    0.103,     // kFoldedResults
    0.136,     // kFoldSteps
};

}  // namespace pyconv::cuda
