// Sums doubtful results directly where they come in bands, as at the edge of a blank area or of a
// fill value. A warp takes a patch (arguments.h), and each lane one of its columns. A column of
// taps then slides down a column of x, so each load serves several terms.
#pragma once

#include "cuda/device/long_sum.cuh"
#include "cuda/filter/fft/item.cuh"

namespace pyconv::cuda::filter::fft {

// After kFaint, results lack only their bright terms.
PYCONV_DEVICE bool lacks_bright_terms(const Pair& pair) { return pair.rounds[kFaint].is_wanted; }

// Finds which columns of points are not all zeros, for the item's 4,096 points.
PYCONV_DEVICE void classify_columns(const Item<false>& item) {
  const int word = item.index * (kThreads * kPoints / 32) + threadIdx.x;
  if (threadIdx.x < kThreads * kPoints / 32)
    item.column_classes()[word] = widened(item.a, item.classes(0), word, item.a.patches.column);
}

// Writes some values of x as the sums take them: finite, and zero unless their terms are lacking.
PYCONV_DEVICE void copy_for_patches(const Item<false>& item, int part, int first,
                                    const auto& values) {
  const double least = lacks_bright_terms(item.pair) ? item.pair.least_bright : 0;
  double* const copy = item.copy_of_x(part) + item.block.position<0>(first);
#pragma unroll
  for (int k = 0; k < item.kAtOnce; ++k)
    copy[k * kThreads] = (fabs(values[k]) >= least) & isfinite(values[k]) ? values[k] : 0;
}

class Patch {
 public:
  PYCONV_DEVICE Patch(const Item<false>& item, int number)
      : item_(item), a_(item.a), grid_(a_.patches) {
    const int column = 32 * grid_.strips.take(number);
    corner_ = number * kPatchRows * grid_.pitch + column;
    is_inside_ = column + lane() < grid_.pitch;
  }

  PYCONV_DEVICE void make() const {
    uint32_t open = 0;  // a bit for each row, in each part
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
      if (!is_inside_ || corner_ + lane() + int64_t{row} * grid_.pitch >= a_.volume) continue;
      const auto [marks, j] = item_.marks_of(position(row));
      const Marks own = *marks;
      open |= ((own.doubtful & ~own.faint) >> j & (1 << kPoints | 1)) << row;
    }
#pragma unroll 1
    for (int part = 0; part < 2; ++part, open >>= kPoints) {
      const uint32_t rows = open % (1 << kPatchRows), lanes = __ballot_sync(~0u, rows);
      // A lone sum that cancels is quicker by itself, as it can stop early (settle.cuh).
      if (!lanes || (cancels(a_, item_.pair) && over_warp(__popc(rows), std::plus()) == 1))
        continue;
      Sums sums = {};
      add_terms(sums, part, lanes);
      store(sums, part, rows);
    }
  }

 private:
  using Sums = double[kPatchRows];
  // kPatchRows taps, one below the other.
  struct Column {
    unsigned tap, place;  // of the first; the latter for the patch's first result
  };

  PYCONV_DEVICE static int lane() { return threadIdx.x % 32; }
  PYCONV_DEVICE int position(int row) const {
    return (corner_ + lane() + unsigned(row) * grid_.pitch) & ((1 << a_.levels) - 1);
  }

  PYCONV_DEVICE Column column_of(int number) const {
    const unsigned tap = grid_.row_taps.take(number), row = number * kPatchRows;
    return {row * grid_.row_taps + tap, corner_ + row * grid_.pitch + a_.memory.tap_places[tap]};
  }

  // It passes over the columns of taps that meet only zeros in those lanes.
  PYCONV_DEVICE void add_terms(Sums& sums, int part, uint32_t lanes) const {
    TotalsMemory<double, Sums> memory;
    Totals totals(memory);
    const bool only_bright = lacks_bright_terms(item_.pair);
#pragma unroll 1
    for (int first = 0; first < grid_.columns; first += 32 * 32) {
      const int turns = min(ceil_div(grid_.columns - first, 32), 32);
      uint32_t own = 0;
#pragma unroll 4
      for (int turn = 0; turn < turns; ++turn) {
        const int number = first + 32 * turn + lane();
        const auto [re, im] =
            classes_from(a_, item_.column_classes(), column_of(number).place).parts;
        const auto [low, high] = part ? im : re;
        own |= uint32_t(number < grid_.columns && (only_bright ? high : high | low) & lanes)
               << turn;
      }
#pragma unroll 1
      for (uint32_t left = over_warp(own, std::bit_or()); left; left &= left - 1) {
        const int turn = __ffs(left) - 1;
        const auto [tap, place] = column_of(first + 32 * turn + lane());
        totals.make_room(sums, 32 * kPatchRows);
#pragma unroll 1
        for (uint32_t busy = __ballot_sync(~0u, own >> turn & 1); busy; busy &= busy - 1) {
          const int from = __ffs(busy) - 1;
          add_column(sums, part, {__shfl_sync(~0u, tap, from), __shfl_sync(~0u, place, from)});
        }
      }
    }
    totals.add_to(sums);
  }

  // Past the kernel's last row the weights are zeros, and x is finite everywhere.
  PYCONV_DEVICE void add_column(Sums& sums, int part, Column column) const {
    const auto load = [](auto& values, const double* from, unsigned i, unsigned step,
                         unsigned last) {
#pragma unroll
      for (double& value : values)
        value = *advanced(from, i = min(i, last), sizeof(double)), i += step;
    };
    double x[2 * kPatchRows - 1], w[kPatchRows];
    load(x, item_.copy_of_x(part), column.place + lane(), grid_.pitch, (1 << a_.levels) - 1);
    load(w, a_.memory.taps, column.tap, grid_.row_taps, a_.taps);
    __syncwarp();  // so that all those are in flight at once
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
#pragma unroll
      for (int row = 0; row < kPatchRows; ++row) sums[row] += x[i + row] * w[i];
    }
  }

  PYCONV_DEVICE void store(const Sums& sums, int part, uint32_t rows) const {
    const bool is_a_part = lacks_bright_terms(item_.pair);
#pragma unroll
    for (int row = 0; row < kPatchRows; ++row) {
      Block::slot(row) = sums[row];
      if (is_a_part && rows >> row & 1)
        Block::slot(kPatchRows + row) = item_.doubtful_result(part, position(row));
    }
    const Tile<false> tile(a_, item_.pair_index, part);
    const Judge& judge = reviews()[item_.pair_index].judge;
    const double bias = item_.bias();
#pragma unroll 1
    for (int offset[1]; rows; rows &= rows - 1) {
      const int row = __ffs(rows) - 1;
      double result = Block::slot(row);
      if (is_a_part) {
        const double faint = Block::slot(kPatchRows + row);
        if (!judge.admits(fabs(faint) + fabs(result))) continue;
        result = judge.snapped_sum(faint, result);
      }
      const double biased[] = {result + bias};
      tile.locate(offset, [&](int) { return position(row); });
      tile.store(offset, biased);
      const auto [marks, j] = item_.marks_of(position(row));
      atomicAnd(&marks->doubtful, ~(1u << (part * kPoints + j)));
    }
  }

  const Item<false>& item_;
  const Arguments& a_;
  const PatchGrid& grid_;
  unsigned corner_;  // its first position
  bool is_inside_;   // this lane's column does not run on into the next row
};

}  // namespace pyconv::cuda::filter::fft
