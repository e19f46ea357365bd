// Sums over the blocks of a cooperative launch.
//
// A block posts its sums to mailboxes in global memory, and the others read them until they are no
// longer blank. That is one trip through L2, where a flag and its two fences would make three.
#pragma once

#include <cooperative_groups.h>

#include <bit>

#include "cuda/device/streaming.cuh"
#include "cuda/norm/affine.cuh"
#include "cuda/norm/merge.h"

namespace pyconv::cuda::norm {

// A barrier for the whole grid, in two halves, so that its latency can be spent on other work.
class GridBarrier {
 public:
  PYCONV_DEVICE void arrive() {
    token_ = cooperative_groups::this_grid().barrier_arrive(), is_pending_ = true;
  }
  // Returns whether it has waited, and so has also been a barrier for the block.
  PYCONV_DEVICE bool wait_if_pending() {
    if (is_pending_) cooperative_groups::this_grid().barrier_wait(std::move(token_));
    return std::exchange(is_pending_, false);
  }

 private:
  cooperative_groups::grid_group::arrival_token token_;
  bool is_pending_ = false;
};

// These bits are a NaN in every type. A sum that has them is posted as another NaN.
inline constexpr uint64_t kBlank = ~uint64_t{0};

// No block may post until the barrier that follows this.
PYCONV_DEVICE void blank_mailboxes(void* mailboxes, int words) {
#pragma unroll 1
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
    static_cast<uint64_t*>(mailboxes)[i] = kBlank;
}

template <class Sum>
struct alignas(Sum) Mailbox {
  static constexpr int kWords = sizeof(Sum) / 8;
  uint64_t words[kWords];

  PYCONV_DEVICE void post(const Sum& sum) {
    const auto letter = std::bit_cast<Mailbox>(sum);
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      ptx::store_relaxed(words + i, letter.words[i] == kBlank ? kBlank >> 1 : letter.words[i]);
  }

  // Clears `has_come` unless all of the sum has.
  PYCONV_DEVICE Sum peek(bool& has_come) const {
    Mailbox letter;
    if constexpr (kWords == 1) letter.words[0] = ptx::load_relaxed(words);
#pragma unroll
    for (int i = 0; i + 1 < kWords; i += 2)
      ptx::load_relaxed(words + i, letter.words[i], letter.words[i + 1]);
#pragma unroll
    for (int i = 0; i < kWords; ++i) has_come &= letter.words[i] != kBlank;
    return std::bit_cast<Sum>(letter);
  }
};

// Each run of 2^shift threads, at most a warp, adds up one result. They all get the sum of
// term(result, k, has_come) over k below `terms`, or zero if their result is not below `count`. A
// term is asked for again if it clears `has_come`.
template <int kAtOnce, class Term>
PYCONV_DEVICE auto sum_terms(int count, int shift, int terms, Term term) {
  const int result = threadIdx.x >> shift, width = 1 << shift;
  bool has_come;
  decltype(term(0, 0, has_come)) sum{}, some[kAtOnce];
#pragma unroll 1
  for (int k = result < count ? threadIdx.x & width - 1 : terms; k < terms; k += kAtOnce * width) {
    do {
      has_come = true;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        some[i] = {};
        if (k + i * width < terms) some[i] = term(result, k + i * width, has_come);
      }
    } while (!has_come);
#pragma unroll
    for (int i = 1; i < kAtOnce; ++i) some[0] = some[0] + some[i];
    sum = sum + some[0];
  }
  return sum_lanes(sum, width);
}

// Adds up the rows, which the whole grid has finished, into dweight and dbias. `tree` has room for
// a sum from each thread.
template <class T>
PYCONV_DEVICE void merge_parameter_rows(const Call& a, const ParameterRows& p,
                                        GradientSums<Wide<T>>* tree) {
  using Sums = GradientSums<Wide<T>>;
  const int lanes = min(ceil_div(p.channels, gridDim.x), blockDim.x);
  const Place at{lanes, min(int(blockDim.x / lanes), ceil_div(p.rows, 4)), int(threadIdx.x % lanes),
                 int(threadIdx.x / lanes)};
#pragma unroll 1
  for (int64_t first = blockIdx.x * lanes; first < p.channels; first += gridDim.x * lanes) {
    const int64_t channel = first + at.lane;
    const int rows = channel < p.channels && at.row_lane < at.row_lanes ? p.rows : 0;
    const auto term = [&](int row) {
      return row < rows ? static_cast<const Sums*>(p.data)[int64_t{row} * p.channels + channel]
                        : Sums{};
    };
    Sums sum[1] = {};
#pragma unroll 1
    for (int k = at.row_lane, gap = at.row_lanes; k < rows; k += 4 * gap) {
      const Sums four[] = {term(k), term(k + gap), term(k + 2 * gap), term(k + 3 * gap)};
      sum[0] = sum[0] + ((four[0] + four[1]) + (four[2] + four[3]));
    }
    sum_rows(sum, 1, at, tree);
    if (at.row_lane == 0 && rows > 0) store_parameter_gradients<T>(a, channel, tree[at.lane]);
    __syncthreads();
  }
}

}  // namespace pyconv::cuda::norm
