// Nanoseconds for each kind of work, as benchmarks/fit_costs.py writes them. These are from an
// H100, but for those of `banded` and `signal`, which are estimates from an H200.
#pragma once

#include "cuda/conv/work.h"

namespace pyconv::cuda {

inline constexpr Work kPrices{
    4027.971,  // kLaunches
    1750.882,  // kSmallLaunches
    0.534,     // kMemory
    1.451,     // kFftTime
    2600.000,  // kBandedSteps
    3700.000,  // kBandedWeightSteps
    190.000,   // kBandedRows
    2660.000,  // kBandedChain
    0.118,     // kDiagonalTaps
    0.184,     // kDiagonalWeightTaps
    1.020,     // kDiagonalPixels
    38.744,    // kDiagonalChain
    2.292,     // kChannelwisePixels
    1.200,     // kSignalTaps
    1.300,     // kSignalWeightTaps
    0.156,     // kHaloTaps
    0.301,     // kHaloWeightTaps
    2.110,     // kHaloStaged
    7.271,     // kHaloStrays
    345.361,   // kHaloBlocks
    39.270,    // kHaloChain
    25.660,    // kStencilSlides
    47.146,    // kStencilWeightSlides
    31.548,    // kStencilStrips
    0.053,     // kStencilSectors
    196.296,   // kStencilChain
    4463.941,  // kHopperLaunches
    0.457,     // kHopperCycles
    0.450,     // kHopperWeightCycles
    0.744,     // kPortableCycles
    105.939,   // kPortableSteps
    119.634,   // kPortableWeightSteps
    81.796,    // kPortableNarrowSteps
    546.513,   // kPortableTiles
    0.550,     // kPortableChain
    0.297,     // kHidden
    1.163,     // kTransposed
    1.174,     // kGathered
    0.426,     // kPackedWeights
    0.298,     // kUnpackedWeights
    0.040,     // kSingleResults
    0.063,     // kScattered
    0.232,     // kScatteredGroups
    5525.023,  // kCublasCalls
    0.529,     // kCublasCycles
    0.491,     // kCublasHidden
    1.928,     // kCublasRagged
    0.227,     // kCublasRaggedBytes
    192.546,   // kCublasTiles
    0.516,     // kCublasChain
    7.650,     // kCublasSlowChain
    0.496,     // kColumnPacks
    0.470,     // kColumnElements
    0.537,     // kFolded
    0.159,     // kFoldedResults
    0.084,     // kFoldSteps
};

}  // namespace pyconv::cuda
