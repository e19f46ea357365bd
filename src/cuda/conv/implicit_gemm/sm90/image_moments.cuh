// The moments (core/norm/moments.h) of a tile's results, from the registers that they were stored
// from. Each sample in the tile gives one part.
//
// Four threads share a column. They sum the distances of its values from a pivot, and the squares
// of those. The first pivot is one of the values, which is nearly always close enough to the mean.
// If it is not, as an outlier would not be, they start again from the mean that they found.
#pragma once

#include "core/norm/moments.h"
#include "cuda/conv/implicit_gemm/epilogue.cuh"

namespace pyconv::cuda::implicit {

// A thread's rounded results: [2 * block of 8 pixels + half of the warp's 16 columns][pixel].
template <class T, int kPixels>
using Results = Pack<T, 2>[kPixels / 4];

// Fills the low half of a word with the top bit of a's byte, and the high half with that of b's.
PYCONV_DEVICE uint32_t spread_signs(uint32_t a, uint32_t b, int byte) {
  uint32_t word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(0xcc88 + 0x1111 * byte));
  return word;
}

// One warp's. Its 16 columns must have the same edges.
template <class T, int kPixels>
class TileMoments {
  static constexpr int kMostAttempts = 8;  // each gains 20 bits or more
  static constexpr float kMostCancellation = 16;

 public:
  // `rows` are the tile's, and `column` is the warp's first.
  PYCONV_DEVICE TileMoments(const Results<T, kPixels>& results, const Line* rows, Line column)
      : results_(results), rows_(rows), column_(column) {}

  // `first_column` is the warp's too.
  PYCONV_DEVICE void store(const Destination& to, Point<int> phase, int group, int first_row,
                           int first_column) const {
    const MomentArguments& a = to.moments;
    const SpaceToDepth& columns = to.depth_map;
    const int half = lane() % 2, column = first_column + lane() / 4 + 8 * half;
    const auto [channel, r] = columns.split(column);
    const int slot = (a.phases.flat(phase) * columns.phases.volume() + columns.phases.flat(r)) *
                         a.samples * a.channels +
                     group * columns.channels + channel;
    const bool stores = lane() % 4 < 2 && column < columns.count();

    int sample = first_row, begin = -a.sample_rows.take(sample);
    PYCONV_ROLLED for (; begin < kPixels && sample < a.samples; begin += a.sample_rows, ++sample) {
      const int tile = ceil_div(max(-begin, 0), kPixels);  // among the sample's
      const Pack<float> moments = of_rows(begin, a.sample_rows, half, stores);
      Pack<float>* const part =
          static_cast<Pack<float>*>(a.data) + (tile * a.tile_slots + sample * a.channels + slot);
      if (stores) *part = moments;
      // Samples start at different places in a tile, so some have a part to spare.
      if (stores && begin + a.sample_rows <= kPixels && tile + 1 < a.sample_tiles)
        part[a.tile_slots] = {};
    }
  }

 private:
  struct Sums {
    float distances, squares;
  };

  PYCONV_DEVICE static int lane() { return threadIdx.x % 32; }

  // Of this thread's column in one `half`. Only a column that `matters` is worth another attempt.
  PYCONV_DEVICE Pack<float> of_rows(int begin, unsigned size, int half, bool matters) const {
    uint32_t rows[kPixels / 32];
    int count = 0;
#pragma unroll
    for (int i = 0; i < kPixels / 32; ++i) {
      const int row = 32 * i + lane();
      rows[i] = __ballot_sync(~0u, rows_[row].meets(column_) & (unsigned(row - begin) < size));
      count += __popc(rows[i]);
    }
    const float share = ptx::reciprocal(max(count, 1));
    const float guesses[] = {results_[10][0], results_[11][0]};
    float pivot = half ? guesses[1] : guesses[0];
    pivot = isfinite(pivot) ? pivot : 0;
    PYCONV_ROLLED for (int attempt = 1;; ++attempt) {
      const float pivots[] = {__shfl_sync(~0u, pivot, 0, 4), __shfl_sync(~0u, pivot, 1, 4)};
      const Sums sums = total(rows, pivots, half);
      const float origin = pivot * kMomentScale, step = sums.distances * share;
      const float mean = origin + step, squares = sums.squares - sums.distances * step;
      const float next = widen(narrow<T>(mean / kMomentScale));
      const bool is_poor = matters & !(kMostCancellation * squares > sums.squares) &
                           isfinite(next) & (next != pivot);
      if (!__any_sync(~0u, is_poor) || attempt == kMostAttempts) [[likely]]
        return {{float(count), mean, step - (mean - origin), ptx::max_nan(squares, 0.f)}};
      pivot = is_poor ? next : pivot;
    }
  }

  // Over the four threads. The rows that are left out take the pivot's value, and so add nothing.
  PYCONV_DEVICE Sums total(const uint32_t (&rows)[kPixels / 32], const float (&pivots)[2],
                           int half) const {
    const Pack<T, 2> fillers[] = {Pack<T, 2>::rounded([&](int) { return pivots[0]; }),
                                  Pack<T, 2>::rounded([&](int) { return pivots[1]; })};
    Sums sums[2][2] = {};
#pragma unroll
    for (int i = 0; i < kPixels / 4; ++i) {
      const Pack<T, 2> pair = select(rows[i / 8], i / 2 % 4, results_[i], fillers[i % 2]);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float distance = fmaf(pair[j], kMomentScale, -pivots[i % 2] * kMomentScale);
        sums[i % 2][j].distances += distance;
        sums[i % 2][j].squares += distance * distance;
      }
    }
    const auto over_threads = [&](float Sums::* field) {
      const float first = sums[0][0].*field + sums[0][1].*field;
      const float second = sums[1][0].*field + sums[1][1].*field;
      const float two = (half ? second : first) + __shfl_xor_sync(~0u, half ? first : second, 1);
      return two + __shfl_xor_sync(~0u, two, 2);
    };
    return {over_threads(&Sums::distances), over_threads(&Sums::squares)};
  }

  // Each element of `pair`, or of `filler` if its bit of `rows` is clear. A byte is a block of
  // rows.
  PYCONV_DEVICE static Pack<T, 2> select(uint32_t rows, int block, Pack<T, 2> pair,
                                         Pack<T, 2> filler) {
    const int first = lane() % 4 * 2;
    if constexpr (sizeof(T) == 2) {
      const uint32_t mask = spread_signs(rows << (7 - first), rows << (6 - first), block);
      return {{(pair.words[0] & mask) | (filler.words[0] & ~mask)}};
    } else {
      return Pack<T, 2>::of(
          [&](int j) { return rows >> first & 1u << (8 * block + j) ? pair[j] : filler[j]; });
    }
  }

  const Results<T, kPixels>& results_;
  const Line* const rows_;
  const Line column_;
};

}  // namespace pyconv::cuda::implicit
