// Sums the terms of a pair's few brightest values directly, so that the transform can leave them
// out. The round's first step lists them in any order; here they are sorted, and then spread.
#pragma once

#include "cuda/filter/fft/item.cuh"

namespace pyconv::cuda::filter::fft {

// Each thread counts the outliers that come before its own.
PYCONV_DEVICE void sort_outliers(const Item<false>& item) {
  const int count = item.outlier_count();
  const Outlier* const found = item.outliers(0);
#pragma unroll 1
  for (int i = item.index * kThreads + threadIdx.x; i < count;
       i += item.a.blocks_to_a_pair() * kThreads) {
    int rank = 0;
#pragma unroll 8
    for (int j = 0; j < count; ++j) rank += found[j].key < found[i].key;
    item.outliers(1)[rank] = found[i];
  }
}

// How many taps have a place in the signal that is less than this.
PYCONV_DEVICE int taps_before(const Arguments& a, int place) {
  if (place <= 0 || place >= a.volume) return place <= 0 ? 0 : a.taps;
  int count = 0, inner = 1;
  for_each_axis(a, [&](int i) {
    const int digit = a.held[i].take(place);
    count = digit < a.kernel[i] ? digit * inner + count : a.kernel[i] * inner;
    inner *= a.kernel[i];
  });
  return count;
}

// For 4,096 consecutive results of each tile, in place of their doubtful values. The outliers take
// turns, so the order of each sum is fixed.
PYCONV_DEVICE void spread_outliers(const Item<false>& item) {
  // A batch is short enough that its sums need no carries.
  constexpr int kBatch = 128, kResults = kThreads * kPoints;
  struct Reach {
    int distance;     // from the first result
    Range<int> taps;  // that lead to one of the results
  };
  static_assert(kResults * sizeof(double) + kBatch * sizeof(Reach) <= kSharedBytes);
  double* const sums = shared<double>(0);
  Reach* const reaches = shared<Reach>(kResults * sizeof(double));
  const Arguments& a = item.a;
  const Outlier* const outliers = item.outliers(1);
  const int count = item.outlier_count(), first_result = item.index * kResults;

  Points v = {};
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = {v[j].im, 0}, sums[j * kThreads + threadIdx.x] = 0;
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
      Reach own{};
      if (threadIdx.x < min(kBatch, count - first)) {
        const int key = outliers[first + threadIdx.x].key, distance = key / 2 - first_result;
        if (key % 2 == part) {
          own = {distance, {taps_before(a, distance - kResults + 1), taps_before(a, distance + 1)}};
        }
      }
      if (threadIdx.x < kBatch) reaches[threadIdx.x] = own;
      if (!__syncthreads_or(own.taps.size())) continue;
#pragma unroll 1
      for (int group = 0; group < kBatch; group += 32) {
        uint32_t lanes = __ballot_sync(~0u, reaches[group + threadIdx.x % 32].taps.size());
#pragma unroll 1
        for (; lanes; lanes &= lanes - 1) {
          const int i = group + __ffs(lanes) - 1;
          const Reach reach = reaches[i];
          const double value = outliers[first + i].value;
          const auto add_terms = [&]<int kCount>(int tap) {
            int places[kCount];
            double w[kCount];
#pragma unroll
            for (int k = 0; k < kCount; ++k) {
              const int number = min(tap + k * kThreads, reach.taps.end - 1);
              places[k] = __ldg(a.memory.tap_places + number), w[k] = __ldg(a.memory.taps + number);
            }
#pragma unroll
            for (int k = 0; k < kCount; ++k) {
              if (tap + k * kThreads < reach.taps.end)
                sums[reach.distance - places[k]] += value * w[k];
            }
          };
          int tap = reach.taps.begin + threadIdx.x;
          if (reach.taps.size() <= 2 * kThreads) {
            add_terms.template operator()<2>(tap);
          } else {
#pragma unroll 1
            for (; tap < reach.taps.end; tap += 8 * kThreads) add_terms.template operator()<8>(tap);
          }
          __syncthreads();
        }
      }
#pragma unroll
      for (int j = 0; j < kPoints; ++j)
        v[j].im += std::exchange(sums[j * kThreads + threadIdx.x], 0);
      __syncthreads();
    }
  }
#pragma unroll
  for (int j = 0; j < kPoints; ++j)
    item.doubtful_results()[first_result + j * kThreads + threadIdx.x] = v[j];
}

}  // namespace pyconv::cuda::filter::fft
