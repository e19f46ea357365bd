// How much of each kind of work an algorithm does on a problem. costs.h puts a price on each kind.
//
// Counts are for one multiprocessor, and are scaled by the card's rates (cuda/card.h). So one list
// of prices serves every card. A chain is a run of steps that wait for each other, however many
// multiprocessors there are.
#pragma once

#include <array>

#include "core/conv/problem.h"
#include "cuda/card.h"

namespace pyconv::cuda {

enum WorkKind : int {
  kLaunches,
  kSmallLaunches,  // of kernels that sum splits, or look for something to repair
  kMemory,         // cycles of traffic, where that bounds a kernel
  kFftTime,        // by its own estimate

  kBandedSteps,  // of a tile over a patch of taps
  kBandedWeightSteps,
  kBandedRows,  // of taps in those steps
  kBandedChain,
  kDiagonalTaps,  // a warp's products
  kDiagonalWeightTaps,
  kDiagonalPixels,  // that a warp stages
  kDiagonalChain,
  kChannelwisePixels,
  kSignalTaps,  // a warp's multiply-adds
  kSignalWeightTaps,
  kSignalLines,  // that a stride makes a load touch, beyond one
  kSignalChain,
  kHaloTaps,  // a warp's multiply-adds
  kHaloWeightTaps,
  kHaloStaged,  // a warp's loads of neighbouring elements
  kHaloStrays,  // the same of elements that lie apart
  kHaloBlocks,
  kHaloChain,
  kStencilSlides,  // of a run of taps down a warp's strips
  kStencilWeightSlides,
  kStencilStrips,
  kStencilSectors,  // touched beyond those of a coalesced access; a store's count fourfold
  kStencilSkips,    // of outputs whose dilated taps pass over an input
  kStencilChain,

  kThinSteps,  // a warp's products for one tap and channel
  kThinWeightSteps,
  kThinTaps,
  kThinLines,    // of the cache, that loads touch
  kThinStrays,   // the same where each lane has a line of its own
  kThinWarps,    // what each does once for its pixels, or its split
  kThinSectors,  // that stores fill only in part
  kThinChain,

  kHopperLaunches,
  kHopperCycles,  // by the model that chooses tiles, where they bound the kernel
  kHopperWeightCycles,
  kPortableCycles,  // of products, where they bound the kernel
  kPortableSteps,   // of a tile, along the sum
  kPortableWeightSteps,
  kPortableNarrowSteps,  // those of them that gather from several taps
  kPortableTiles,
  kPortableChain,
  kHidden,           // the cycles of products or of traffic, whichever are fewer
  kTransposed,       // traffic of packing an image in squares
  kGathered,         // and element by element
  kPackedWeights,    // elements
  kUnpackedWeights,  // of a gradient
  kSingleResults,    // that are not stored in chunks
  kScattered,        // traffic of those that lie a stride apart
  kScatteredFar,     // the same where they leave the cache before their neighbours come
  kScatteredGroups,  // and of those whose neighbours are another group's

  kCublasCalls,
  kCublasSlowCalls,  // without tensor cores, or with ragged rows
  kCublasCycles,     // of products, where they bound the kernel
  kCublasHidden,
  kCublasRagged,       // cycles of products whose rows are not whole chunks
  kCublasRaggedBytes,  // and their traffic
  kCublasTiles,
  kCublasChain,  // terms of a sum
  kCublasSlowChain,
  kColumnPacks,     // traffic of im2col in packs of channels
  kColumnElements,  // and element by element
  kFolded,          // traffic of col2im
  kFoldedResults,
  kFoldSteps,  // of its loops over windows
  kWorkKinds
};

using Work = std::array<double, kWorkKinds>;

inline double x_bytes(const ConvProblem& p) {
  return 1.0 * p.batch * p.channels * p.window.inputs() * size_of(p.dtype);
}
inline double y_bytes(const ConvProblem& p) {
  return 1.0 * p.batch * p.filters * p.window.outputs() * size_of(p.dtype);
}
inline double w_bytes(const ConvProblem& p) {
  return 1.0 * p.filters * p.group_channels() * p.window.taps() * size_of(p.dtype);
}
// Those of x that a pass reads or writes, leaving out what the strides step over.
inline double touched_x_bytes(const ConvProblem& p) {
  double bytes = x_bytes(p);
  for (const Axis& a : p.window.axes) {
    const bool is_within_sectors =
        &a == &p.window.width() && p.x_strides().position * size_of(p.dtype) < 32;
    if (p.pass != Pass::kBackwardData && !is_within_sectors)
      bytes *= std::min(1.0 * a.output * a.kernel / a.input, 1.0);
  }
  return bytes;
}

// A multiprocessor's share of some work; and the cycles that its share of some traffic takes.
inline double share(const ConvProblem& p, double count) { return count / p.device.multiprocessors; }
inline double traffic(const ConvProblem& p, double bytes) {
  return share(p, bytes) / memory_rate(p.device);
}

Work fft_work(const ConvProblem&);
Work banded_work(const ConvProblem&);
Work diagonal_work(const ConvProblem&);
Work channelwise_work(const ConvProblem&);
Work signal_work(const ConvProblem&);
Work halo_work(const ConvProblem&);
Work stencil_work(const ConvProblem&);
Work thin_work(const ConvProblem&);
Work implicit_sm90_work(const ConvProblem&);
Work implicit_sm80_work(const ConvProblem&);
Work gemm_work(const ConvProblem&);

}  // namespace pyconv::cuda
