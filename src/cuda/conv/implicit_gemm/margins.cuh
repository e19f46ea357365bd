// The epilogue's first step when the product makes the gradient of a padded image (conv/margins.h).
#pragma once

#include "cuda/conv/implicit_gemm/epilogue.cuh"

namespace pyconv::cuda::implicit {

// Stores the sums in the margins, and then points the tile's lines at x, for the rest. The
// arguments are as for TileRepair::run.
template <class Tile, int kRows, int kColumns, class Real, int kCount, class Sync>
PYCONV_DEVICE void store_margins(const Destination& to, Line* rows, Line* columns,
                                 const Real (&sums)[kCount], Sync sync) {
  constexpr int kThreads = 128, kOwnRows = ceil_div(kRows, kThreads), kRun = std::min(kCount, 16);
  static_assert(kCount % kRun == 0);
  const Margins& m = to.margins;
  const int thread = threadIdx.x % kThreads;
  Line in_x[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows && thread + i * kThreads < kRows; ++i) {
    Line& row = rows[thread + i * kThreads];
    auto [n, channel, at] = to.terms.locate(row.offset);
    const int offset = m.x.offset(n, 0, m.place_in_x(at)), phase = m.take_phase(at);
    in_x[i] = {offset, m.stored.contains(at) ? row.edges : Line::kNoRow};
    row = {m.sums.offset(n, phase, m.index(at)), m.inner.contains(at) ? Line::kNoRow : row.edges};
  }
  int column_in_x;
  if (thread < kColumns) {
    auto [n, channel, at] = to.terms.locate(columns[thread].offset);
    column_in_x = m.x.offset(0, channel, m.size.flat(at));
    columns[thread].offset = m.sums.offset(0, m.take_phase(at) + channel, 0);
  }
  sync();
#pragma unroll
  for (int first = 0; first < kCount; first += kRun) {
    uint32_t edges = Line::kNoRow;
#pragma unroll
    for (int i = first; i < first + kRun; ++i) edges &= rows[Tile::row_of(i)].edges;
    if (edges) continue;  // as most rows are inner
#pragma unroll
    for (int i = first; i < first + kRun; ++i) {
      const Line row = rows[Tile::row_of(i)], column = columns[Tile::column_of(i)];
      if (row.meets(column))
        *ptx::offset(static_cast<Real*>(m.sums.data), row.offset + column.offset) = sums[i];
    }
  }
  sync();
#pragma unroll
  for (int i = 0; i < kOwnRows && thread + i * kThreads < kRows; ++i)
    rows[thread + i * kThreads] = in_x[i];
  if (thread < kColumns) columns[thread].offset = column_in_x;
  sync();
}

}  // namespace pyconv::cuda::implicit
