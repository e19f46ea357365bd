// Convolution as a tensor-core product with a matrix of patches that is never stored.
//
//   forward          y (pixels, filters)  = patches of x (pixels, taps * channels) . w
//   backward-data    x (pixels, channels) = patches of y (pixels, taps * filters) . w, by phases
//   backward-weight  w (taps * channels, filters) = transposed patches of x . y, with split-K
//
// Layout   patches come from a channels-last image. An image that is not one, or whose channels do
//          not fill 16-byte chunks, is packed first. Results are written in either order.
// Threads  see the two families of kernels: sm90/ for Hopper, and sm80/ for any card.
// Limits   a sample has under 2^31 elements, and a patch at most 2^20.
// Wins     wherever a group has more than a few channels on either side.
//
// This file rewrites a problem so that narrow layers still fill the tensor cores:
//
//   space-to-depth  a strided axis moves the `stride` phases of x into its channels, which leaves a
//                   stride of 1 and ceil(kernel / stride) taps. Three channels become twelve.
//   unfolding       a pixel of x takes the inputs of its next few taps as channels too, so the
//                   taps are fewer and further apart. One channel under 3 x 3 x 3 becomes 9
//                   under 3.
//   stacking        a few neighbouring pixels of the result become the columns of one, whose window
//                   spans all of theirs. Twelve columns become sixty.
//   merging         neighbouring groups become one, with block-diagonal weights.
//
// All can add zero weights, which would spread a NaN; so can 3xTF32. The kernels then
// repair any result that is not finite (repair.cuh).
#pragma once

#include <cmath>

#include "cuda/conv/implicit_gemm/product.h"

namespace pyconv::cuda::implicit {

Math math_of(const ConvProblem&);

// The adjoint of an axis with no stride, whose taps are in reverse.
inline Axis flipped(const Axis& a) {
  return {a.output, a.input, a.kernel, 1, a.dilation, a.span() - 1 - a.before};
}

// A channel of x after space-to-depth.
struct DepthChannel {
  int channel;
  Point<int> phase;
};

// Numbers one group's channels after space-to-depth, so that those which are neighbours in x's
// memory stay neighbours.
struct SpaceToDepth {
  Box<int> phases;        // 1 on an axis that is left alone
  Divisor<int> channels;  // of x itself
  bool channels_last;

  PYCONV_INLINE int count() const { return channels * phases.volume(); }
  PYCONV_INLINE DepthChannel split(int index) const {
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
  Pass pass;
  Math math;
  int chunk;           // elements in 16 bytes
  int groups, merged;  // after merging; and how many went into each
  SpaceToDepth depth_map;
  int filters;  // in a group
  Point<int> stack{1, 1, 1};
  bool flips = false;  // a backward-data pass of one phase is a forward one with its taps reversed
  bool unfolds = false;  // the phases of `depth_map` are neighbouring taps, whatever the stride
  bool pads_narrow, pads_odd;  // pixels
  bool pads_in_fetch = false;  // those of whole chunks, which then need no copy
  bool may_transpose;          // the weights of backward-data, in place of packing them
  bool may_be_planar;          // see Product
  bool adds_zeros = false;     // to the weights of a forward or backward-data pass
  bool needs_repair = false;
  double cost = INFINITY;  // as a Kernel's

  Lowering(const ConvProblem&, const Family&);

  // The window after space-to-depth. Phase r of its input q is x's input q * step + r - shift.
  Window to_depth(const Window&) const;
  Point<int> step(const Window&) const;
  Point<int> shift(const Window&) const;

  // The product for some samples, seen through the problem's window or a piece's.
  Product product(const ConvProblem&, const Window&, int64_t batch) const;

  // The channels of a group of x, or of y; and how many a channels-last copy has room for.
  SpaceToDepth channels_of(bool x) const {
    return x ? depth_map : SpaceToDepth{{1, 1, 1}, filters, true};
  }
  int packed_channels(bool x) const;
  // Whether the kernels can read x, or y, as the channels-last image that it is.
  bool reads_in_place(const ConvProblem&, bool x) const;
  // Whether the copy of x, or y, is the same as `other`'s of its x, or y.
  bool packs_like(const Lowering& other, bool x, bool other_x) const;
  // The product's columns, as channels of the result.
  SpaceToDepth columns(const ConvProblem&) const;

  // Whether the lowered weights, (filter, tap, channel), are laid out just as the problem's are.
  bool keeps_weights(const ConvProblem& p) const {
    return pass != Pass::kBackwardData && p.w_strides().channel == 1 &&
           depth_map.count() == p.group_channels() && packed_channels(true) == p.group_channels() &&
           columns(p).count() == filters;
  }

 private:
  void merge(const ConvProblem&, int width);
  void try_padding_in_fetch(const ConvProblem&, const Family&);
  // Each calls visit() with every such rewriting that may pay.
  template <class Visit>
  void for_each_space_to_depth(const ConvProblem&, Visit);
  template <class Visit>
  void for_each_unfolding(const ConvProblem&, Visit);
  template <class Visit>
  void for_each_stacking(const ConvProblem&, Visit);
};

}  // namespace pyconv::cuda::implicit
