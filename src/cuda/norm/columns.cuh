// Walking down columns. x is seen as a list of row-major matrices. A thread keeps to one pack of
// columns, so whatever belongs to a column stays in its registers.
#pragma once

#include "cuda/device/index.h"
#include "cuda/norm/element.cuh"
#include "cuda/norm/sums.cuh"

namespace pyconv::cuda::norm {

// The rows that a thread loads before it uses any.
inline constexpr int kBatch = 4;

struct Columns {
  int64_t rows, columns;
  int64_t packs;  // in one row of every matrix. A strip is `lanes` of them.
  int lanes, row_lanes;
  bool is_planar;  // a row is one pack, and neighbouring threads take neighbouring rows
  // The same columns go on in this many samples, which are `sample_size` elements apart.
  Divisor<int> samples = 1;
  int64_t sample_size = 0;

  PYCONV_INLINE int64_t strips() const { return ceil_div(packs, lanes); }
  // A step is a batch for each thread of a block.
  PYCONV_INLINE int64_t steps() const { return samples * ceil_div(rows, kBatch * row_lanes); }
};

template <class T, int kSize>
struct ColumnWalk : Place {
  struct Step {
    int64_t row, offset;  // of its first pack
    int size;             // how many of its packs exist
  };
  struct Batch {
    Pack<T, kSize> packs[kBatch];
    PYCONV_DEVICE Pack<T, kSize> operator[](int i) const { return packs[i]; }
  };

  const Columns& c;
  int64_t pack, origin, rows, rows_before;  // the last are those of earlier matrices

  PYCONV_DEVICE ColumnWalk(const Columns& c, int64_t strip) : Place{c.lanes, c.row_lanes}, c(c) {
    const int inner = c.is_planar ? row_lanes : lanes;
    lane = threadIdx.x % inner, row_lane = threadIdx.x / inner;
    if (c.is_planar) std::swap(lane, row_lane);
    pack = strip * lanes + lane;
    rows = pack < c.packs && row_lane < row_lanes ? c.rows : 0;
    const int64_t matrix = pack * kSize / c.columns;
    origin = pack * kSize + matrix * (c.rows - 1) * c.columns, rows_before = matrix * c.rows;
  }

  PYCONV_DEVICE Step step(int64_t index) const {
    int64_t start = origin;
    if (c.samples > 1) {
      int rest = index;
      start += c.samples.take(rest) * c.sample_size, index = rest;
    }
    Step step{index * (kBatch * row_lanes) + row_lane};
    step.offset = start + step.row * c.columns;
    const int left = min(rows - step.row, int64_t{kBatch * kThreads}) * (step.row < rows);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) step.size += i * row_lanes < left;
    return step;
  }
  PYCONV_DEVICE int64_t row(const Step& step, int i) const { return step.row + i * row_lanes; }
  // `gap` elements follow each row of a tensor with a pitch.
  PYCONV_DEVICE int64_t offset(const Step& step, int i, int64_t gap = 0) const {
    return step.offset + (rows_before + step.row) * gap + i * (row_lanes * (c.columns + gap));
  }

  // Zeros where there is no such row, or no `data`.
  PYCONV_DEVICE Batch load(const void* data, const Step& step, int64_t gap = 0) const {
    Batch batch;
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      batch.packs[i] = load_if<T, kSize>(data && i < step.size, data, offset(step, i, gap));
    return batch;
  }

  // Adds a step of x to the moments of each column.
  PYCONV_DEVICE void add(Moments<Wide<T>> (&moments)[kSize], const Call& a, const Step& step,
                         int64_t gap = 0) const {
    const Batch x = load(a.x, step, gap);
    add_rows<kBatch>(moments, step.size, a.centres,
                     [&](int i, int j) { return x[i][j] * Wide<T>(a.scale); });
  }
};

}  // namespace pyconv::cuda::norm
