// Correlation by the fast Fourier transform, for the "fft" rows of filters and of convolution:
//
//   y[group, image, filter, o] = sum over channels c and taps t of
//                                padded x[group, image, c, o - before + t] * w[group, filter, c, t]
//
// Layout   overlap-save. A tile of any rank is stored in row-major order and transformed as one
//          long signal, in which each tap is a fixed offset. So its sides may have any length, and
//          only its volume is padded to a power of two (tiling.h, transform.h).
// Threads  share out the tiles or, if those are few and large, each step of one tile.
// Limits   stride and dilation are 1. The scratch must hold the spectra of one group's kernels.
// Wins     from one or two hundred taps. Unlike other FFTs it keeps each result's error within the
//          bound of its own window (tile.h).
#pragma once

#include <array>
#include <functional>

#include "core/plan/context.h"
#include "core/tensor/window.h"

namespace pyconv::cpu::PYCONV_ISA::fft {

inline constexpr int kMaxTileRank = 5;
using Sizes = std::array<int64_t, kMaxTileRank>;

struct Problem {
  int element_bytes;  // of the arithmetic: float or double
  int rank;
  Axis axes[kMaxTileRank];
  bool pads_zeros[kMaxTileRank];
  int64_t groups, images, channels, filters;
  bool skips_zeros;  // a zero weight is no term
  bool truncates;    // results become integers, so none may fall just short of a whole number
  int64_t x_spacing, w_spacing, y_spacing;  // in bytes, between a row's elements; for the cost
  size_t scratch_limit, tile_size;          // the latter of a thread's own memory
};

// The indices from `begin` on, and how far apart a tile holds them.
struct Region {
  Sizes begin, size, stride;
};

// How the transforms reach the arrays. Every buffer holds float or double.
class Operands {
 public:
  // Channels are `pitch` apart. The region may lie outside x, in part or whole.
  virtual void load_input(int64_t group, int64_t image, const Region&, int64_t pitch,
                          void* tile) const = 0;
  // As a dense (channel, tap) array. Only a lone filter may have weights that are not finite.
  virtual void load_weights(int64_t group, int64_t filter, void* taps) const = 0;
  // It may spoil the gaps between the region's rows, and the rest of its last vector.
  virtual void store(int64_t group, int64_t image, int64_t filter, const Region&,
                     void* tile) const = 0;
};

struct Estimate {
  double cost;          // in nanoseconds of one thread; infinite if no tile fits
  double threads;       // how many it can keep busy
  size_t scratch_size;  // within the limit

  // For choosing among plans: the cost, and a little more if threads would be idle.
  double rank() const { return cost * (1 + 0.5 / threads); }
};

// A problem whose tiles have been chosen.
struct Prepared {
  Estimate estimate;
  std::function<void(const Operands&, std::byte* scratch)> correlate;
};

Prepared prepare(const Problem&);

}  // namespace pyconv::cpu::PYCONV_ISA::fft
