// Convolution as a tensor-core product with a matrix of patches that is never stored.
//
//   forward          y (pixels, filters)  = patches of x (pixels, taps * channels) . w
//   backward-data    x (pixels, channels) = patches of y (pixels, taps * filters) . w, by phases
//   backward-weight  w (taps * channels, filters) = transposed patches of x . y, in slices of
//   pixels
//
// Layout   patches are gathered 16 bytes at a time from a channels-last image. An image that is not
//          one, or whose channels do not fill such chunks, is packed first. Results are written in
//          either order.
// Threads  a block of four warps makes a tile of 128 rows (tile.cuh).
// Limits   a sample has under 2^31 elements, and a filter at most 8192 taps once each axis is
//          rounded up to a power of two.
// Wins     wherever a group has more than a few channels on either side.
//
// This file rewrites a problem so that narrow layers still fill the tensor cores:
//
//   folding  a strided axis moves the `stride` phases of x into its channels, which leaves a
//            stride of 1 and ceil(kernel / stride) taps. Three channels become twelve.
//   merging  neighbouring groups become one, with block-diagonal weights.
//
// Both can add zero weights, which would spread a NaN; so can splitting a float. The kernels then
// recompute any result that is not finite.
#pragma once

#include "core/conv.h"
#include "cuda/device/index.h"
#include "cuda/runtime.h"

namespace pyconv::cuda::implicit {

// How products are formed. kSplit is full float32 accuracy from three TF32 products.
enum class Math : uint8_t { kFloat64, kSplit, kTf32, kFloat16, kBFloat16 };

inline constexpr int kTileRows = 128, kThreads = 128, kRowBytes = 128, kStages = 3;
inline constexpr int kNarrowestWeightTile = 32;

// The widest tile whose accumulators fit in registers.
constexpr int widest_tile(Math math) { return math <= Math::kSplit ? 64 : 128; }

// Whether an image product's tile can use one fetch of patches for several taps. That takes them
// through registers, which costs the widest 16-bit tile more than it saves.
constexpr bool can_reuse(Math math, int width) { return math < Math::kFloat16 || width < 128; }

// How many blocks with a tile of this width share a multiprocessor.
constexpr int resident_blocks(Math math, int width) { return width < widest_tile(math) ? 3 : 2; }

// The tile widths that an architecture's kernels have: the powers of two in this range.
struct TileWidths {
  int narrowest, widest;
};

// A channel of the folded x.
struct FoldedChannel {
  int channel;
  Point<int> phase;
};

// Numbers the channels of one group of the folded x, so that those which are neighbours in x's
// memory stay neighbours.
struct Folding {
  Box<int> phases;        // 1 on an axis that is not folded
  Divisor<int> channels;  // before folding
  bool channels_last;

  PYCONV_INLINE int count() const { return channels * phases.volume(); }
  PYCONV_INLINE FoldedChannel split(int index) const {
    if (channels_last) return {channels.take(index), phases.split(index)};
    const Point<int> phase = phases.take(index);
    return {index, phase};
  }
  PYCONV_INLINE int index(int channel, Point<int> phase) const {
    return channels_last ? phases.flat(phase) * channels + channel
                         : channel * phases.volume() + phases.flat(phase);
  }
};

struct Lowering {
  Math math;
  int chunk;           // elements in 16 bytes
  int groups, merged;  // after merging; and how many went into each
  Folding folding;
  int filters;  // in a group
  int tile_width;
  bool needs_repair;

  Lowering(const ConvProblem&, TileWidths);

  // The window over the folded x. Phase r of its input q is x's input q * stride + r - shift.
  Window fold(const Window&) const;
  Point<int> shift(const Window&) const;

  // Whether the lowered weights, (filter, tap, channel), are laid out just as the problem's are.
  bool keeps_weights(const ConvProblem& p) const {
    return p.w_strides().channel == 1 && folding.count() == p.group_channels() &&
           p.group_channels() % chunk == 0;
  }

  // A group's channels as the image that patches come from has them, and the tile's columns.
  int source_channels(Pass pass) const {
    return round_up(pass == Pass::kBackwardData ? filters : folding.count(), chunk);
  }
  int columns(Pass pass) const { return pass == Pass::kBackwardData ? folding.count() : filters; }
};

// Into how many slices a weight gradient's `steps` are best cut, to fill the GPU with tiles.
int choose_slices(const DeviceInfo&, const Lowering&, int64_t tiles, int64_t steps, int64_t most);

}  // namespace pyconv::cuda::implicit
