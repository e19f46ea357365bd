// What Hopper's kernels share: passing stages of a pipeline from role to role.
#pragma once

#include "cuda/conv/implicit_gemm/epilogue.cuh"
#include "cuda/conv/implicit_gemm/sm90/arguments.h"
#include "cuda/device/early_start.cuh"
#include "cuda/device/long_sum.cuh"
#include "cuda/device/tma.cuh"
#include "cuda/device/wgmma.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::implicit {

// A role's place in a pipeline. Each stage has three barriers, at the start of shared memory: the
// producer has filled it, the transform warps have finished with it, and the consumers have.
class PipelineState {
 public:
  enum State { kFull, kTransformed, kEmpty };
  static constexpr int kBytes = 3 * kMostStages * 8;  // of a pipeline's barriers

  // `index` tells a block's pipelines apart.
  PYCONV_DEVICE PipelineState(const Pipeline& pipeline, int index)
      : pipeline_(pipeline),
        barriers_(ptx::shared_address(ptx::shared_memory()) + index * kBytes) {}

  // A warp sets up barriers one at a time, so each warp takes a stage of its own. It must then
  // fence for the async proxy, and the block must synchronise.
  PYCONV_DEVICE void initialize(int stage, int consumer_warps, int producers = 1) const {
    if (!ptx::elect()) return;
    ptx::initialize_barrier(barrier(kFull, stage), producers);
    ptx::initialize_barrier(barrier(kTransformed, stage), 32 * kTransformWarps);
    ptx::initialize_barrier(barrier(kEmpty, stage), consumer_warps);
  }

  PYCONV_DEVICE std::byte* data() const {
    return ptx::shared_memory() + pipeline_.offset + place.stage * pipeline_.stage_bytes;
  }
  PYCONV_DEVICE uint32_t address() const { return ptx::shared_address(data()); }
  // The 16-byte chunks from the first stage to this one.
  PYCONV_DEVICE int chunks_from_first() const { return place.stage * (pipeline_.stage_bytes >> 4); }
  PYCONV_DEVICE uint32_t barrier(State state) const { return barrier(state, place.stage); }

  // On the first lap, every stage is empty already.
  PYCONV_DEVICE void wait(State state) const {
    ptx::wait(barrier(state), place.parity ^ (state == kEmpty));
  }
  PYCONV_DEVICE void advance() {
    if (++place.stage == pipeline_.stages) place = {0, place.parity ^ 1};
  }

  // Every thread of the transform warps arrives, as racecheck does not see one lane stand for all.
  PYCONV_DEVICE void finish_transform() const {
    ptx::fence_for_async_proxy();
    ptx::arrive(barrier(kTransformed));
  }

  struct Place {
    int stage, parity;
  } place{};

 private:
  PYCONV_DEVICE uint32_t barrier(State state, int stage) const {
    return barriers_ + 8 * (state * kMostStages + stage);
  }

  const Pipeline& pipeline_;
  uint32_t barriers_;
};

// Where the TMA's run of pixels starts for a row of the product; `row` becomes the sample.
PYCONV_DEVICE Point<int> start_of_run(const Raster& raster, int& row) {
  const Point<int> q = raster.grid.take(row);
  return {q.d * raster.step.d + raster.corner.d, q.h * raster.step.h + raster.corner.h,
          q.w * raster.step.w + raster.corner.w};
}

// Totals::take for accumulators that wgmma may still be adding to.
template <class Sums>
PYCONV_DEVICE void take_products(Totals<float, Sums>& totals, Sums& sums, int additions = 0) {
  ptx::wgmma_wait<0>();
  ptx::pin(sums);
  totals.take(sums, additions);
  ptx::pin(sums);
}

// What tensor cores lose of floats by truncating them to TF32. Half a unit is added, so that they
// then round these to nearest.
PYCONV_DEVICE Pack<float> low_parts(const Pack<float>& values) {
  return Pack<float>::of([&](int j) {
    const float high = __uint_as_float(__float_as_uint(values[j]) & ~0x1fffu);
    return __uint_as_float(__float_as_uint(values[j] - high) + 0x1000);
  });
}

// The transform warps store the low parts of `bytes` of floats, `distance` further on. Each has
// kBatch loads in flight, and returns the largest magnitude that it met.
template <int kBatch>
PYCONV_DEVICE float add_low_parts(std::byte* data, int bytes, int distance) {
  constexpr int kStride = 16 * 32 * kTransformWarps;
  float largest = 0;
#pragma unroll 1
  for (int first = 16 * (threadIdx.x - 32); first < bytes; first += kBatch * kStride) {
    Pack<float> values[kBatch];
    const auto exists = [&](int i) { return i * kStride < bytes - first; };
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      values[i] = exists(i) ? Pack<float>::load(data + first + i * kStride) : Pack<float>{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Pack<float>& v = values[i];
      largest =
          fmaxf(largest, fmaxf(fmaxf(fabsf(v[0]), fabsf(v[1])), fmaxf(fabsf(v[2]), fabsf(v[3]))));
      Pack<float> low = low_parts(v);
      ptx::pin(low.words);  // so that only the store is conditional, and takes no branch
      if (exists(i)) low.store(data + distance + first + i * kStride);
    }
  }
  return largest;
}

inline Grid hopper_grid(int blocks, int threads) {
  return {.blocks = blocks, .threads = threads, .shared_bytes = kSharedBytes, .starts_early = true};
}

// Calls body.operator()<kMath, kSize>() for a `math` from kMaths and a `size` from kSizes.
template <auto& kSizes, Math... kMaths, class Body>
void with_math_and_size(Math math, int size, Body body) {
  const auto with_size = [&]<Math kMath, size_t... kIndex>(std::index_sequence<kIndex...>) {
    ((math == kMath && size == kSizes[kIndex] ? body.template operator()<kMath, kSizes[kIndex]>()
                                              : void()),
     ...);
  };
  (with_size.template operator()<kMaths>(std::make_index_sequence<std::size(kSizes)>{}), ...);
}

}  // namespace pyconv::cuda::implicit
