// Puts right the sums of a tile that are not finite, some of which zeros may have spoilt.
//
// A sum whose window holds a NaN is NaN in any case, and so are all the sums that share the window.
// That settles most of them, at the cost of reading each window once. The rest are formed again
// from their own terms.
#pragma once

#include "cuda/conv/implicit_gemm/epilogue.cuh"

namespace pyconv::cuda::implicit {

// The terms of the result's element at `offset` in a piece.
template <class T>
class ElementTerms {
 public:
  PYCONV_DEVICE ElementTerms(const ImageTerms& a, int offset) : a_(a) {
    auto [n, group, at] = a.locate(offset);
    const int column = a.group_channels.take(group);
    d_ = a.d.run(at.d), h_ = a.h.run(at.h), w_ = a.w.run(at.w);
    source_ = static_cast<const T*>(a.source) + int64_t{n} * a.sample_stride +
              group * a.depth * a.channel_stride;
    weights_ = static_cast<const T*>(a.weights) +
               (group * a.group_step + column * a.column_step + d_.weight + h_.weight + w_.weight);
  }

  // Whether the window holds a NaN in its first channel, as it does if a whole pixel is missing.
  PYCONV_DEVICE bool starts_with_nan() const {
    bool found = false;
    for_each_line([&](const T* line, const T*) {
#pragma unroll 4
      for (int t = 0; t < w_.count; ++t)
        found |= isnan(widen(*ptx::offset(line, a_.w.source(w_, t))));
      return false;
    });
    return found;
  }

  PYCONV_DEVICE bool holds_nan() const {
    return a_.in_packs ? holds_nan<kPackSize<T>, 8>(a_.packs) : holds_nan<1, 16>(a_.depth);
  }

  PYCONV_DEVICE Wide<T> sum() const {
    constexpr int kBatch = 8;
    Wide<T> total = 0, run = 0;
    for_each_line([&](const T* line, const T* taps) {
      const int count = w_.count * a_.depth;
      PYCONV_ROLLED for (int first = 0; first < count && !isnan(total); first += kBatch) {
        T x[kBatch], w[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          int t = min(first + i, count - 1);
          const int c = a_.depth.take(t);
          x[i] = *ptx::offset(line, a_.w.source(w_, t) + c * a_.channel_stride);
          w[i] = *ptx::offset(taps, t * a_.w.weight_step() + c * a_.depth_step);
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (first + i < count) run += widen(x[i]) * widen(w[i]);
        }
        carry(total, run);
      }
      return isnan(total);
    });
    return total + run;
  }

 private:
  // Calls visit(source, weights) for each line of taps, until that returns true.
  template <class Visit>
  PYCONV_DEVICE bool for_each_line(Visit visit) const {
    PYCONV_ROLLED for (int d = 0; d < d_.count; ++d) {
      PYCONV_ROLLED for (int h = 0; h < h_.count; ++h) {
        if (visit(ptx::offset(source_, a_.d.source(d_, d) + a_.h.source(h_, h)),
                  ptx::offset(weights_, d * a_.d.weight_step() + h * a_.h.weight_step()))) {
          return true;
        }
      }
    }
    return false;
  }

  // A pixel has `length` packs of kSize channels.
  template <int kSize, int kBatch>
  PYCONV_DEVICE bool holds_nan(const Divisor<int>& length) const {
    return for_each_line([&](const T* line, const T*) {
      const int count = w_.count * length;
      bool found = false;
      PYCONV_ROLLED for (int first = 0; first < count && !found; first += kBatch) {
        Pack<T, kSize> packs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          int t = min(first + i, count - 1);
          const int c = length.take(t) * kSize;
          packs[i] =
              Pack<T, kSize>::load(ptx::offset(line, a_.w.source(w_, t) + c * a_.channel_stride));
        }
#pragma unroll
        for (int i = 0; i < kBatch * kSize; ++i) found |= isnan(packs[i / kSize][i % kSize]);
      }
      return found;
    });
  }

  const ImageTerms& a_;
  AxisTerms::Run d_, h_, w_;
  const T *source_, *weights_;
};

// It lives in shared memory, and 128 threads run it together.
template <class T, int kRows, int kColumns>
class TileRepair {
  static constexpr int kThreads = 128;
  static_assert(kColumns <= 64);

 public:
  // Tile::row_of(i) and Tile::column_of(i) place this thread's sum i. `memory` is room for them.
  template <class Tile, int kCount, class Memory, class Sync>
  PYCONV_DEVICE void run(const Destination& to, const Line* rows, const Line* columns,
                         int first_column, Wide<T> (&sums)[kCount], Memory& memory, Sync sync) {
    PYCONV_ROLLED for (int row = thread(); row < kRows; row += kThreads) is_suspect_[row] = false;
    sync();
    // With is_suspect here, the compiler would spill registers to keep its answers for later.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (isnan(0 * sums[i])) is_suspect_[Tile::row_of(i)] = true;
    }
    sync();
    settle(to, rows, columns, first_column);
    sync();

    uint64_t left[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool is_settled = settled_[Tile::row_of(i)] >> Tile::column_of(i) & 1;
      if (!is_settled && is_suspect(sums[i])) left[i / 64] |= uint64_t{1} << i % 64;
      if (is_settled) sums[i] = NAN;
    }
    if (left[0] | left[1]) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) memory[i] = sums[i];
      PYCONV_ROLLED while (left[0] | left[1]) {
        const int i = left[0] ? __ffsll(left[0]) - 1 : __ffsll(left[1]) + 63;
        left[1] &= left[1] - !left[0], left[0] &= left[0] - 1;
        const int offset = rows[Tile::row_of(i)].offset + columns[Tile::column_of(i)].offset;
        memory[i] = ElementTerms<T>(to.terms, offset).sum();
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = memory[i];
    }
    __syncwarp();
    sync();
  }

 private:
  PYCONV_DEVICE static int thread() { return threadIdx.x % kThreads; }

  // Zeros make only NaN. Truncation to TF32 can also turn a NaN into an infinity.
  PYCONV_DEVICE static bool is_suspect(Wide<T> sum) {
    return sizeof(T) == 4 ? !isfinite(sum) : isnan(sum);
  }

  // A thread takes a row. Its columns share a window if they have the same phase and group.
  PYCONV_DEVICE void settle(const Destination& to, const Line* rows, const Line* columns,
                            int first_column) {
    const auto window_of = [&](int column) {
      const auto [channel, phase] = to.depth_map.split(first_column + column);
      const int group = to.terms.group_channels.quotient(channel);
      const bool exists = column < kColumns && first_column + column < to.depth_map.count();
      return exists ? to.depth_map.index(group, phase) : -1;
    };
    const int windows[] = {window_of(thread() % 32), window_of(thread() % 32 + 32)};
    const auto sharing = [&](int window) {
      return __ballot_sync(~0u, windows[0] == window) |
             uint64_t{__ballot_sync(~0u, windows[1] == window)} << 32;
    };
    PYCONV_ROLLED for (int row = thread(); row < kRows; row += kThreads) {
      uint64_t settled = sharing(-1);
      PYCONV_ROLLED for (uint64_t left = ~settled; left;) {
        const int column = __ffsll(left) - 1;
        const uint64_t same =
            sharing(__shfl_sync(~0u, column < 32 ? windows[0] : windows[1], column));
        left &= ~same;
        if (!is_suspect_[row]) continue;
        if (rows[row].meets(columns[column])) {
          // A search through all of a window costs about as much as a few of its sums.
          const ElementTerms<T> terms(to.terms, rows[row].offset + columns[column].offset);
          if (!terms.starts_with_nan() && (__popcll(same) < 8 || !terms.holds_nan())) continue;
        }
        settled |= same;
      }
      settled_[row] = settled;
    }
  }

  uint64_t settled_[kRows];  // a bit for each column: its sum is NaN, or there is none
  bool is_suspect_[kRows];
};

}  // namespace pyconv::cuda::implicit
