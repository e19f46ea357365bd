// The way out for a dense correlation whose padding is no term, but would meet a weight that is not
// finite. The kernels that pad a tile with zeros send their tiles at the edges here.
#pragma once

#include "core/conv/element.h"
#include "cuda/filter/access.cuh"
#include "cuda/filter/tile_grid.h"

namespace pyconv::cuda::filter {

// This block's tile, term by term.
static __device__ __noinline__ void make_by_definition(const TileGrid& grid, const FilterData& data,
                                                       const void* w) {
  const FilterProblem& p = grid.p;
  const Origin origin = grid.origin_of(blockIdx.x);
  int results = 1, taps = 1;
#pragma unroll
  for (int i = 0; i < kTileRank; ++i) results *= grid.size[i], taps *= p.axes[i].kernel;
#pragma unroll 1
  for (int number = threadIdx.x; number < results; number += blockDim.x) {
    int64_t output[kTileRank];
    Cell target{origin.y};
#pragma unroll
    for (int i = 0, rest = number; i < kTileRank; rest /= grid.size[i++]) {
      target.move_in_y(p.axes[i], output[i] = origin.begin[i] + rest % grid.size[i]);
    }
    if (target.is_outside) continue;
    BlockedSum<double> sum;
#pragma unroll 1
    for (int tap = 0; tap < taps; ++tap) {
      Cell cell{origin.x};
      int64_t offset = origin.w;
#pragma unroll
      for (int i = 0, rest = tap; i < kTileRank; rest /= int(p.axes[i++].kernel)) {
        const int t = rest % int(p.axes[i].kernel);
        cell.move_in_x(p.axes[i], output[i] - p.axes[i].before + t);
        offset += t * p.axes[i].w_stride;
      }
      const double weight = read<double>(p.w_type, w, offset);
      if (cell.is_outside || (weight == 0 && p.skips_zeros)) continue;
      sum.add(weight * read<double>(p.x_type, data.x, cell.offset));
    }
    store_any(p, data.y, target.offset, sum.total());
  }
}

}  // namespace pyconv::cuda::filter
