// A filter's results cut into equal tiles, for the kernels that work a tile at a time.
#pragma once

#include <algorithm>

#include "core/filter/problem.h"
#include "cuda/device/index.h"

namespace pyconv::cuda::filter {

// The most axes along which a tile is longer than 1.
inline constexpr int kTileRank = kMaxFilterAxes;

// What every card with more than 64 KiB of shared memory lets a block have.
inline constexpr int kMostSharedBytes = 99 << 10;

// Where a tile starts: its first result on the tile's axes, and the offsets that the other axes
// add.
struct Origin {
  int64_t begin[kTileRank];
  int64_t x, w, y;
};

struct TileGrid {
  // The tile's axes are the filtered ones, and the innermost of the rest. Its size starts at 1.
  explicit TileGrid(const FilterProblem&);

  bool is_filtered(int axis) const;
  void swap_axes(int, int);  // of a tile's
  void set_size(int axis, int64_t results);
  int64_t tiles() const;

  PYCONV_INLINE Origin origin_of(int tile) const {
    Origin origin{};
    for (int i = 0; i < kTileRank; ++i) {
      origin.begin[i] = int64_t{counts[i].take(tile)} * size[i];
      origin.w += origin.begin[i] * p.axes[i].w_step;
    }
    for (int i = kTileRank; i < p.rank; ++i) {
      const int index = counts[i].take(tile);
      origin.x += index * p.axes[i].x_stride;
      origin.w += index * p.axes[i].w_step;
      origin.y += index * p.axes[i].y_stride;
    }
    return origin;
  }

  // Here the axes run from the innermost outwards: first the tile's, and then the others. Axes of
  // size 1 fill the tile's up.
  FilterProblem p;
  int tile_rank = 0;              // without those
  int size[kTileRank];            // in results
  Divisor<int> counts[kMaxRank];  // of tiles along each axis
};

// Whether the inner axis is short and not filtered, and the outer goes on where it ends.
inline bool is_colour(const FilterAxis& inner, const FilterAxis& outer) {
  return inner.is_identity() && inner.output <= 8 && inner.w_step == 0 &&
         outer.x_stride == inner.x_stride * inner.output &&
         outer.y_stride == inner.y_stride * inner.output;
}

// What a pass of so many taps multiplies x by. A gain of -1 turns the maximum into the minimum, and
// a small power of two keeps the sum of a mean from overflowing.
inline float gain_of(const FilterProblem& p, int taps) {
  if (p.op == FilterOp::kMean) return 0.5f / std::bit_floor(unsigned(taps));
  return p.op == FilterOp::kMin ? -1 : 1;
}

// The number after n in 1, 2, 3, ... 8, 10, 12, 14, 16, 20, ..., for a search over sizes.
inline int64_t next_size(int64_t n) {
  return n + std::max<int64_t>(std::bit_floor(uint64_t(n)) / 4, 1);
}

}  // namespace pyconv::cuda::filter
