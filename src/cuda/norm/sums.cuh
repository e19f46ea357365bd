// What the norms add up, and how a block's threads combine it. The order is always fixed.
#pragma once

#include <concepts>

#include "cuda/device/pack.cuh"

namespace pyconv::cuda::norm {

PYCONV_DEVICE float inverse(float count) { return ptx::reciprocal(count); }
PYCONV_DEVICE double inverse(double count) { return 1 / count; }

// Welford's running moments, and Chan's rule for joining two. Neither subtracts large sums, and the
// mean is kept in two parts, so an offset or an outlier costs no digits.
template <class R>
struct alignas(16) Moments {
  R count, mean;
  R rest;     // what the mean lost in rounding
  R squares;  // of the distances from the mean

  // Adds value(0) to value(size - 1), where size is at most kMost. Unless `centres`, the mean stays
  // zero.
  template <int kMost, class Value>
  PYCONV_DEVICE void add(int size, bool centres, Value value) {
    if (size == 0) return;
    if (centres && count == 0) mean = value(0);
    R sum = 0, sum_of_squares = 0;
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      const R distance = i < size ? value(i) - mean - rest : 0;
      sum += distance, sum_of_squares += distance * distance;
    }
    count += size;
    if (!centres) sum = 0;
    const R step = sum * inverse(count);
    move_mean(step), squares += sum_of_squares - sum * step;
  }

  PYCONV_DEVICE Moments operator+(const Moments& other) const {
    if (count == 0) return other;
    if (other.count == 0) return *this;
    const R total = count + other.count, gap = (other.mean - mean) + (other.rest - rest);
    const R step = gap * (other.count * inverse(total));
    Moments both{total, mean, rest, squares + other.squares + gap * step * count};
    both.move_mean(step);
    return both;
  }

  PYCONV_DEVICE void move_mean(R step) {
    const R old = mean;
    step += rest, mean += step, rest = step - (mean - old);
  }
};

// Adds value(i, j) for each i below `size` to moments[j], whose counts are all equal.
template <int kMost, class R, int kSize, class Value>
PYCONV_DEVICE void add_rows(Moments<R> (&moments)[kSize], int size, bool centres, Value value) {
  const auto add = [&](R count, int size) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      moments[j].count = count;
      moments[j].template add<kMost>(size, centres, [&](int i) { return value(i, j); });
    }
  };
  // The usual case is compiled apart, with no tests.
  const R count = moments[0].count;
  size == kMost&& count != 0 ? add(count, kMost) : add(count, size);
}

// Sums of a gradient, and of its product with the normalised x.
template <class R>
struct alignas(2 * sizeof(R)) GradientSums {
  R plain, with_x;

  PYCONV_DEVICE void add(R gradient, R x) { plain += gradient, with_x += gradient * x; }
  PYCONV_DEVICE GradientSums operator+(const GradientSums& other) const {
    return {plain + other.plain, with_x + other.with_x};
  }
  PYCONV_DEVICE GradientSums operator*(R factor) const { return {plain * factor, with_x * factor}; }
};

// The same move for each of a sum's numbers.
template <std::floating_point R, class Move>
PYCONV_DEVICE R moved(R sum, Move move) {
  return move(sum);
}
template <class R, class Move>
PYCONV_DEVICE Moments<R> moved(const Moments<R>& m, Move move) {
  return {move(m.count), move(m.mean), move(m.rest), move(m.squares)};
}
template <class R, class Move>
PYCONV_DEVICE GradientSums<R> moved(const GradientSums<R>& s, Move move) {
  return {move(s.plain), move(s.with_x)};
}

// The total over each run of `size` lanes of a warp, a power of two, in that run's first lane.
template <class Sum>
PYCONV_DEVICE Sum sum_lanes(Sum sum, int size) {
#pragma unroll 1
  for (int gap = 1; gap < size; gap *= 2)
    sum = sum + moved(sum, [&](auto value) { return __shfl_xor_sync(~0u, value, gap); });
  return sum;
}

// Adds the first kCount sums to those of the lane `gap` away. The two lanes each keep half of them,
// at the front; `first` moves to the first one's index. A lone sum is left to the lower lane.
template <int kCount, class Sum, int kSize>
PYCONV_DEVICE void fold(Sum (&sums)[kSize], int gap, int& first, bool& keeps_any) {
  const bool is_upper = threadIdx.x & gap;
  const auto swap = [&](auto value) { return __shfl_xor_sync(~0u, value, gap); };
  if constexpr (kCount == 1) sums[0] = sums[0] + moved(sums[0], swap), keeps_any &= !is_upper;
#pragma unroll
  for (int j = 0; j < kCount / 2; ++j) {
    Sum kept = sums[j], sent = sums[j + kCount / 2];
    if (is_upper) std::swap(kept, sent);
    sums[j] = kept + moved(sent, swap);
  }
  first += is_upper * (kCount / 2);
}

// A block's threads as a table of `row_lanes` by `lanes`, and this thread's place in it. Threads
// left over have a row_lane past the end.
struct Place {
  int lanes, row_lanes, lane, row_lane;
};

// Adds up each thread's first `width` sums down the table. Total j of a lane is left in
// shared[j * lanes + lane]. Every thread must call this, and none may still be reading `shared`.
template <class Sum, int kSize>
PYCONV_DEVICE void sum_rows(const Sum (&sums)[kSize], int width, const Place& at, Sum* shared) {
  const int row_size = width * at.lanes;
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    if (j < width && at.row_lane < at.row_lanes)
      shared[at.row_lane * row_size + j * at.lanes + at.lane] = sums[j];
  }
  __syncthreads();
#pragma unroll 1
  for (int rows = at.row_lanes; rows > 1; rows = ceil_div(rows, 4)) {
    const int kept = ceil_div(rows, 4) * row_size;
#pragma unroll 1
    for (int i = threadIdx.x; i < kept; i += blockDim.x) {
      const auto term = [&](int k) {
        return i + k * kept < rows * row_size ? shared[i + k * kept] : Sum{};
      };
      shared[i] = (shared[i] + term(1)) + (term(2) + term(3));
    }
    __syncthreads();
  }
}

// Adds to a partial sum in global memory that no other thread touches, without waiting for it.
template <class R>
PYCONV_DEVICE void add_to(GradientSums<R>* target, const GradientSums<R>& sums, bool is_first) {
  if (is_first) {
    *target = sums;
  } else {
    atomicAdd(&target->plain, sums.plain), atomicAdd(&target->with_x, sums.with_x);
  }
}

}  // namespace pyconv::cuda::norm
