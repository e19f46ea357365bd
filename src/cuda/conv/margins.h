// Backward-data under a padding mode, which adds what falls on the padding to the pixels that it
// repeats.
//
// A kernel makes the gradient of the padded image, and stores its inner part straight into x. The
// margins are the rest: the padding, and the pixels that it may repeat. Their sums wait in the
// scratch, in the wide type, for a small kernel that folds them. So every result is rounded once.
#pragma once

#include "cuda/conv/load.h"
#include "cuda/device/index.h"

namespace pyconv::cuda {

inline bool has_margins(const ConvProblem& p) {
  return p.pass == Pass::kBackwardData && !p.input.is_plain();
}

// The problem as its kernel sees it. If it has margins, x includes the padding.
ConvProblem with_margins(ConvProblem);

// For the ConvAlgorithm::fuses_input of an algorithm whose kernels take Margins.
bool fuses_margins(const ConvProblem&, const ConvAlgorithm&);

// The padded image is cut into blocks, of one pixel unless a kernel's columns hold several phases.
struct Margins {
  Margins() = default;
  explicit Margins(const ConvProblem&, Point<int> block = {1, 1, 1});

  size_t scratch_size() const;
  // With the addresses of one run.
  Margins at(const ConvData& data, void* scratch) const {
    Margins margins = *this;
    if (batch) margins.x.data = data.x, margins.sums.data = scratch;
    return margins;
  }
  // Finishes x, after the kernel.
  void fold(const Context&) const;

  // Whether there are any, in a run.
  PYCONV_INLINE explicit operator bool() const { return sums.data; }

  struct Blocks {
    Point<int> begin, size;

    PYCONV_INLINE bool contains(Point<int> q) const {
      return (unsigned(q.d - begin.d) < unsigned(size.d)) &
             (unsigned(q.h - begin.h) < unsigned(size.h)) &
             (unsigned(q.w - begin.w) < unsigned(size.w));
    }
  };

  struct Array {
    void* data;
    int sample, channel, position;  // strides

    PYCONV_INLINE int offset(int n, int c, int place) const {
      return n * sample + c * channel + place * position;
    }
  };

  // Numbers the blocks that are not inner. They are three rims: at the ends of the depth, then of
  // the height, and then of the width.
  PYCONV_INLINE int index(Point<int> q) const {
    const auto& [begin, size] = inner;
    const Point<int> i{q.d - begin.d, q.h - begin.h, q.w - begin.w};
    if (unsigned(i.d) >= unsigned(size.d))
      return ((i.d < 0 ? q.d : q.d - size.d) * grid.h + q.h) * grid.w + q.w;
    if (unsigned(i.h) >= unsigned(size.h))
      return rim_ends[0] + (i.d * (grid.h - size.h) + (i.h < 0 ? q.h : q.h - size.h)) * grid.w +
             q.w;
    return rim_ends[1] + (i.d * size.h + i.h) * (grid.w - size.w) + (i.w < 0 ? q.w : q.w - size.w);
  }
  // Turns a pixel into its block, and returns what its phase adds to a channel of `sums`.
  PYCONV_INLINE int take_phase(Point<int>& at) const {
    return block.flat({block.d.take(at.d), block.h.take(at.h), block.w.take(at.w)}) * channels;
  }
  // A pixel of the padded image, in x.
  PYCONV_INLINE int place_in_x(Point<int> at) const {
    return size.flat({at.d - before.d, at.h - before.h, at.w - before.w});
  }

  Array sums, x;  // both in x's order
  // Unless it accumulates, a kernel also stores what will be overwritten, to fill whole sectors.
  Blocks inner, stored;
  Box<int> size, block;             // the first is x's
  Point<int> before, padded, grid;  // the last two are the padded size, in pixels and in blocks
  int rim_ends[kMaxAxes], batch, channels;
  bool accumulate;
  DType dtype;
  PaddingMode mode;
};

}  // namespace pyconv::cuda
