// Split-K for Hopper's image kernel, where a product has few tiles and long sums. Each split of a
// tile stores partial sums. A second kernel adds them in a fixed order, and runs the epilogue.
//
// Layout   a thread's partial sums are packs, one for each 8 pixels, a warpgroup's worth apart.
// Threads  the second kernel has a warpgroup for each kStripPixels of a consumer's sums, so that
//          a few tiles still keep many multiprocessors reading.
#pragma once

#include "cuda/conv/implicit_gemm/sm90/image_epilogue.cuh"
#include "cuda/conv/implicit_gemm/sm90/image_schedule.cuh"

namespace pyconv::cuda::implicit {

// This thread's first pack. `half` is 0 unless two consumers share the tile.
PYCONV_DEVICE Pack<float>* partials_of(const ImageArguments& a, int index, int half, int pixels) {
  const int part = a.cooperative ? 2 * index + half : index;
  return reinterpret_cast<Pack<float>*>(a.partials) + part * (pixels / 8 * ptx::kWarpgroup) +
         threadIdx.x % ptx::kWarpgroup;
}

// Leaves out the strips that lie past the product's last row.
template <int kCount>
PYCONV_DEVICE void store_partials(const float (&sums)[kCount], Pack<float>* partials, int rows) {
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) {
    if (8 * i / kStripPixels * kStripPixels >= rows) break;
    partials[i * ptx::kWarpgroup] = Pack<float>::of([&](int j) { return sums[4 * i + j]; });
  }
}

// With no other block to leave room for, the registers can hold all the loads of a few splits.
template <Math kMath>
__global__ void __launch_bounds__(ptx::kWarpgroup, 1)
    add_splits(const __grid_constant__ ImageArguments a) {
  using Epilogue = EpilogueFor<kMath, kStripPixels>;
  constexpr int kPacks = kStripPixels / 8, kSplitsAtOnce = 4;
  __shared__ Epilogue epilogue;

  int index = blockIdx.x;
  const int strip = a.strips.take(index), half = a.cooperative ? index % 2 : 0;
  const int pixels = a.strips * kStripPixels;
  index = (index >> a.cooperative) * a.splits;
  WorkTile tile(a, index, pixels);
  tile.first_row += strip * kStripPixels, tile.first_column += half * kWgmmaM;
  const Destination& to = a.result;
  if (tile.first_row >= to.rows || tile.columns_left(a) <= 0) return;
  // The bias and the scale are ready, as the first kernel waited before it let this one start.
  epilogue.locate(to, tile.phase, tile.group, tile.first_row, tile.first_column);
  ptx::wait_for_earlier_kernels();

  typename Epilogue::Sums sums = {};
  PYCONV_ROLLED for (int first = 0; first < a.splits; first += kSplitsAtOnce) {
    Pack<float> terms[kSplitsAtOnce][kPacks];
#pragma unroll
    for (int k = 0; k < kSplitsAtOnce * kPacks; ++k) {
      const int split = first + k / kPacks, pack = strip * kPacks + k % kPacks;
      terms[k / kPacks][k % kPacks] =
          split < a.splits ? partials_of(a, index + split, half, pixels)[pack * ptx::kWarpgroup]
                           : Pack<float>{};
    }
#pragma unroll
    for (int k = 0; k < kSplitsAtOnce * kPacks * 4; ++k)
      sums[k % (kPacks * 4)] += terms[k / (kPacks * 4)][k / 4 % kPacks][k % 4];
  }
  TotalsMemory<float, typename Epilogue::Sums> memory;
  epilogue.store(
      to, sums, tile.first_column, to.hazard, memory, 0, [] { return false; },
      [&] { return tile; });
}

}  // namespace pyconv::cuda::implicit
