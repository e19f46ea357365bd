// The kernels that apply a functor to broadcast operands: one that maps, and one that also sums.
//
// Layout   any strides. Threads move 16-byte packs along the innermost axis whenever the mapped
//          results allow it; an input that does not line up with them is gathered.
// Threads  `map` takes packs in the order of the results' memory. `map_and_sum` gives each kept
//          pack to some lanes of a block, which stride over the summed axes and combine in a fixed
//          order; long sums are cut into splits, whose partial sums a second launch adds.
// Limits   offsets fit an int; map_reduce.cpp cuts up larger map-reduces.
#pragma once

#include <cmath>

#include "core/elementwise/functors.h"
#include "cuda/device/long_sum.cuh"
#include "cuda/device/pack.cuh"
#include "cuda/elementwise/walk.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {

// Whether a functor has so much code that fewer copies of it are worth fewer loads in flight.
template <class F>
inline constexpr bool kIsLong = false;

template <class F, class T, int kSize>
struct Mapper {
  using W = Wide<T>;
  static constexpr int kInputs = F::kInputs.size(), kMapped = F::kMapped.size();
  static constexpr int kSummed = F::kSummed.size(), kOperands = kInputs + kMapped + kSummed;
  // The packs that a thread has in flight: enough for about 32 bytes of input.
  static constexpr int kBatch = (kSize == 1 ? 2 : 1) * (kInputs <= 3 && !kIsLong<F> ? 2 : 1);

  static consteval char letter(int i) {
    return i < kInputs             ? F::kInputs[i]
           : i < kInputs + kMapped ? F::kMapped[i - kInputs]
                                   : F::kSummed[i - kInputs - kMapped];
  }
  template <int kIndex>
  using Type = std::conditional_t<letter(kIndex) == 'd', T,
                                  std::conditional_t<letter(kIndex) == 'w', W, int64_t>>;

  // Where a pack's first element is in each operand. If the pack runs over the end of its row,
  // `left` elements are in that row and `wrap` more is added to the offsets of the others.
  struct Place {
    int offsets[kOperands] = {}, wrap[kInputs + 1] = {};
    int left = kSize;
    bool valid;
  };

  // Moves each place by its index, whose digits are the axes from `axis` to `end`.
  template <int kCount>
  PYCONV_DEVICE static void advance(const Walk& walk, Place (&places)[kCount],
                                    int (&indices)[kCount], int axis, int end) {
#pragma unroll 1
    for (; axis < end; ++axis) {
#pragma unroll
      for (int b = 0; b < kCount; ++b) {
        const int digit = walk.sizes[axis].take(indices[b]);
#pragma unroll
        for (int i = 0; i < kOperands; ++i) places[b].offsets[i] += digit * walk.strides[axis][i];
      }
    }
  }

  using Inputs = W[kBatch][kSize][kInputs + 1];

  // Issues the loads of every input before it converts any.
  template <int kIndex = 0>
  PYCONV_DEVICE static void load(const Walk& walk, const Place (&places)[kBatch], Inputs& inputs) {
    if constexpr (kIndex < kInputs) {
      using P = Pack<Type<kIndex>, kSize>;
      P packs[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const Place& at = places[b];
        const auto* source =
            ptx::offset(static_cast<const Type<kIndex>*>(walk.data[kIndex]), at.offsets[kIndex]);
        if (kSize == 1 || walk.access[kIndex] == Access::kVector) {
          packs[b] = P::load(source);
        } else if (walk.access[kIndex] == Access::kSplat) {
          packs[b] = P::of([value = *source](int) { return value; });
        } else {
          packs[b] = P::of([&](int j) {
            return *ptx::offset(source,
                                j * walk.steps[kIndex] + (j < at.left ? 0 : at.wrap[kIndex]));
          });
        }
      }
      load<kIndex + 1>(walk, places, inputs);
#pragma unroll
      for (int i = 0; i < kBatch * kSize; ++i) {
        inputs[i / kSize][i % kSize][kIndex] = packs[i / kSize][i % kSize];
      }
    }
  }

  struct Sums {
    W values[kSize][kSummed + 1] = {};

    template <class Update>
    PYCONV_DEVICE void update(Update update) {
#pragma unroll
      for (int i = 0; i < kSize * kSummed; ++i) {
        W& value = values[i % kSize][i / kSize];
        value = update(value, i % kSize, i / kSize);
      }
    }
  };

  // Applies the functor to a batch of packs. A place that is not valid must still be readable.
  PYCONV_DEVICE static void apply(const Walk& walk, const Place (&places)[kBatch], Sums& sums) {
    Inputs inputs;
    load(walk, places, inputs);
    W constants[kMaxConstants];
#pragma unroll
    for (int i = 0; i < kMaxConstants; ++i) constants[i] = walk.constants[i];

#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (!places[b].valid) break;
      W results[kSize][kMapped + kSummed];
#pragma unroll
      for (int j = 0; j < kSize; ++j) F::apply(inputs[b][j], results[j], constants);
      sums.update([&](W sum, int j, int i) { return sum + results[j][kMapped + i]; });
      static_for<kMapped>([&]<int kResult>() {
        constexpr int kIndex = kInputs + kResult;
        using P = Pack<Type<kIndex>, kSize>;
        auto* target = static_cast<Type<kIndex>*>(walk.data[kIndex]) + places[b].offsets[kIndex];
        if (walk.accumulate >> kResult & 1) {
          const P old = P::load(target);
#pragma unroll
          for (int j = 0; j < kSize; ++j) results[j][kResult] += old[j];
        }
        P::rounded([&](int j) { return results[j][kResult]; }).store(target);
      });
    }
  }
};

template <class F, class T, int kSize>
__global__ void __launch_bounds__(kMapReduceThreads) map(const Walk walk) {
  using S = Mapper<F, T, kSize>;
  const int first = walk.first + (blockIdx.x * S::kBatch * kMapReduceThreads + threadIdx.x) * kSize;
  if (first >= walk.kept) return;
  typename S::Place places[S::kBatch];
  int indices[S::kBatch], next_rows[S::kBatch];
  bool runs_over = false;
#pragma unroll
  for (int b = 0; b < S::kBatch; ++b) {
    places[b].valid = first + b * kMapReduceThreads * kSize < walk.kept;
    next_rows[b] = indices[b] = places[b].valid ? first + b * kMapReduceThreads * kSize : first;
    places[b].left = walk.sizes[0] - walk.sizes[0].take(next_rows[b]);
    ++next_rows[b];
    runs_over |= places[b].left < kSize;
  }
  S::advance(walk, places, indices, 0, walk.rank);
  if (kSize > 1 && runs_over) {
    typename S::Place next[S::kBatch];
    S::advance(walk, next, next_rows, 1, walk.rank);
#pragma unroll
    for (int b = 0; b < S::kBatch; ++b) {
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) {
        places[b].wrap[i] =
            next[b].offsets[i] - places[b].offsets[i] - places[b].left * walk.steps[i];
      }
    }
  }
  typename S::Sums none;
  S::apply(walk, places, none);
}

template <class F, class T, int kSize>
__global__ void __launch_bounds__(kMapReduceThreads, 1) map_and_sum(const Walk walk) {
  using S = Mapper<F, T, kSize>;
  using W = Wide<T>;
  constexpr int kRun = 32;  // batches that are summed before they join the total, for accuracy

  const bool innermost = walk.sums_innermost;
  const int fast_lanes = innermost ? walk.summed_lanes : walk.kept_lanes;
  const int fast = threadIdx.x & (fast_lanes - 1), slow = threadIdx.x >> (__ffs(fast_lanes) - 1);
  const int lane = innermost ? fast : slow, unit = innermost ? kSize : 1;
  int block = blockIdx.x;
  const int split = walk.splits.take(block);
  const int kept = (block * walk.kept_lanes + (innermost ? slow : fast)) * (innermost ? 1 : kSize);
  const int begin = split * walk.split_length, step = walk.summed_lanes * unit;
  const int end = kept < walk.kept ? begin + min(walk.split_length, walk.summed - begin) : begin;

  typename S::Place origin[1];
  int kept_index[] = {kept};
  S::advance(walk, origin, kept_index, 0, walk.kept_rank);
  const typename S::Place& base = origin[0];
  typename S::Sums total, run;
  for (int index = begin + lane * unit; index < end;) {
#pragma unroll 1
    for (int i = 0; i < kRun && index < end; ++i, index += S::kBatch * step) {
      typename S::Place places[S::kBatch];
      int indices[S::kBatch];
#pragma unroll
      for (int b = 0; b < S::kBatch; ++b) {
        places[b] = base;
        places[b].valid = index + b * step < end;
        indices[b] = places[b].valid ? index + b * step : index;
      }
      S::advance(walk, places, indices, walk.kept_rank, walk.rank);
      S::apply(walk, places, run);
    }
    total.update([&](W sum, int j, int i) {
      carry(sum, run.values[j][i]);
      return sum;
    });
  }
  total.update([&](W sum, int j, int i) { return sum + run.values[j][i]; });

  // Combine within the pack if it lies along a summed axis, then across lanes, then across warps.
  const int width = innermost ? 1 : kSize;
  if (innermost) {
    total.update([&](W sum, int j, int i) {
      if (j > 0) total.values[0][i] += sum;
      return sum;
    });
  }
  const int nearest = innermost ? 1 : fast_lanes, reach = nearest * walk.summed_lanes;
  for (int distance = nearest; distance < min(reach, 32); distance *= 2) {
    total.update([&](W sum, int j, int) {
      return j < width ? sum + __shfl_xor_sync(~0u, sum, distance) : sum;
    });
  }
  if (const int hop = max(nearest, 32); reach > hop) {
    __shared__ W shared[S::kSummed][kSize][kMapReduceThreads];
    total.update([&](W sum, int j, int i) { return shared[i][j][threadIdx.x] = sum; });
    __syncthreads();
    for (int other = hop; lane == 0 && other < reach; other += hop) {
      total.update([&](W sum, int j, int i) { return sum + shared[i][j][threadIdx.x + other]; });
    }
  }

  if (lane != 0 || kept >= walk.kept) return;
  static_for<S::kSummed>([&]<int kResult>() {
    constexpr int kIndex = S::kInputs + S::kMapped + kResult;
    const auto store = [&]<class Result>(Result* target, int step, bool in_one_pack,
                                         bool accumulate) {
      W sums[kSize];
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        sums[j] = total.values[j][kResult];
        if (accumulate && j < width) sums[j] += widen(target[j * step]);
      }
      if (in_one_pack)
        return Pack<Result, kSize>::rounded([&](int j) { return sums[j]; }).store(target);
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (j < width) target[j * step] = narrow<Result>(sums[j]);
      }
    };
    if (walk.partials) {
      store(static_cast<W*>(walk.partials) + ((kResult * walk.splits + split) * walk.kept + kept),
            1, !innermost, false);
    } else {
      store(
          static_cast<typename S::template Type<kIndex>*>(walk.data[kIndex]) + base.offsets[kIndex],
          walk.steps[kIndex], !innermost && walk.access[kIndex] == Access::kVector,
          walk.accumulate >> (S::kMapped + kResult) & 1);
    }
  });
}

template <class F, class T, int kSize>
void launch_map_reduce(const Walk& walk, const Context& context) {
  if constexpr (F::kSummed.empty()) {
    constexpr int kPerBlock = kMapReduceThreads * Mapper<F, T, kSize>::kBatch * kSize;
    launch(map<F, T, kSize>, {ceil_div(walk.kept - walk.first, kPerBlock), kMapReduceThreads},
           context, walk);
  } else {
    const int64_t blocks = ceil_div(walk.kept, walk.kept_lanes * (walk.sums_innermost ? 1 : kSize));
    launch(map_and_sum<F, T, kSize>, {blocks * walk.splits, kMapReduceThreads}, context, walk);
  }
}

// A MapReduceLauncher. `Packs` says which functors and types have a kernel for packs. The one for
// single elements can take any walk, and so can one for smaller packs if it only maps.
template <class F, class Packs>
void launch_functor(DType dtype, bool packed, const Walk& walk, const Context& context) {
  constexpr bool kIsWideMap = F::kSummed.empty() && F::kInputs.find('d') == F::kInputs.npos &&
                              F::kMapped.find('d') == F::kMapped.npos;
  const auto body = [&]<class Data>() {
    using T = std::conditional_t<kIsWideMap, Wide<Data>, Data>;
    constexpr int kSize = Packs::template kServe<F, T> ? kPackSize<T> : 1;
    (packed ? launch_map_reduce<F, T, kSize> : launch_map_reduce<F, T, 1>)(walk, context);
  };
  if constexpr (F::kTakesIntegers) {
    with_type(dtype, body);
  } else {
    with_float_type(dtype, body);
  }
}

#define PYCONV_MAP_REDUCE_LAUNCHER(name, F) launch_functor<F, Packs>,

}  // namespace pyconv::cuda
