// Hopper's forward and backward-data kernel.
//
// Layout   a tile is kPixels pixels of one phase, by 64 or 128 columns of one group. The pixels
//          are wgmma's N, since a long N reads the least shared memory.
// Threads  blocks are persistent, and take every gridDim.x-th tile. There are two consumer
//          warpgroups. Cooperative ones share each tile, which halves the fetching of pixels. In
//          ping-pong they take tiles in turn, so that one's epilogue runs while the other
//          multiplies.
#pragma once

#include "cuda/conv/implicit_gemm/sm90/image_consumer.cuh"
#include "cuda/conv/implicit_gemm/sm90/image_producers.cuh"

namespace pyconv::cuda::implicit {

template <Math kMath, int kPixels>
__global__ void __launch_bounds__(3 * ptx::kWarpgroup, 1)
    image_kernel(const __grid_constant__ ImageArguments a) {
  constexpr bool kIsHalf = element_size(kMath) == 2;
  constexpr int kRegisters = 168, kFewRegisters = kPixels <= 128 ? 88 : kIsHalf ? 56 : 40;
  const bool gathers = kIsHalf && a.patches.padded.data;
  const int warp = ptx::uniform_warp_index();
  static_assert(kMostStages == 3 * 4, "each warp sets up a stage");
  if (warp == 2) {
    ptx::prefetch(a.patches.map);
    ptx::prefetch(a.weights.maps[0]);
    Retries::own().initialize();
  }
  PipelineState(a.pixel_pipeline, 0)
      .initialize(warp, a.cooperative ? 8 : 4, gathers ? kGatherThreads : 1);
  PipelineState(a.weight_pipeline, 1).initialize(warp, a.cooperative ? 8 : 4);
  ptx::fence_for_async_proxy();
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  if (warp < 4) {
    ptx::shrink_registers<kFewRegisters>();
    if constexpr (kMath == Math::k3xTf32) {
      if (warp > 0) return transform_pixels<kPixels>(a);
    } else {
      if (warp > 0 && gathers) return gather_pixels<kPixels>(a, warp - 1);
    }
    // With the other lanes gone, the compiler keeps a producer's numbers in uniform registers.
    if (!ptx::elect()) return;
    Producer<kMath, kPixels> producer(a);
    if (warp == 0) return producer.template run<kMath == Math::k3xTf32, true>();
    if (kMath != Math::k3xTf32 && warp == 1) producer.template run<true, false>();
  } else {
    ptx::grow_registers<(3 * kRegisters - kFewRegisters) / 2>();
    Consumer<kMath, kPixels>(a, warp / 4 - 1).run();
  }
}

template <Math... kMaths>
void launch_image_kernel(Math math, int pixels, int blocks, const ImageArguments& arguments,
                         const Context& context) {
  with_math_and_size<kPixelTiles, kMaths...>(math, pixels, [&]<Math kMath, int kPixels>() {
    if constexpr (has_pixel_tile(kMath, kPixels)) {
      launch(image_kernel<kMath, kPixels>, hopper_grid(blocks, 3 * ptx::kWarpgroup), context,
             arguments);
      if (arguments.splits == 1) return;
      const int strips = blocks / arguments.splits * arguments.strips << arguments.cooperative;
      launch(add_splits<kMath>,
             {.blocks = strips, .threads = ptx::kWarpgroup, .starts_early = true}, context,
             arguments);
    }
  });
}

}  // namespace pyconv::cuda::implicit
