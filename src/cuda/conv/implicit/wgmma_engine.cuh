// Multiplies a stage with Hopper's wgmma. Patches pass through registers, where they can be picked
// row by row, and rounded or split; only a 16-bit weight product reads them straight from shared
// memory.
//
// No proxy fence comes between the copies and wgmma. Completed copies are already in shared memory,
// and the fence would also wait for those that are still on their way.
#pragma once

#include "cuda/conv/implicit/tile.cuh"
#include "cuda/device/wgmma.cuh"

namespace pyconv::cuda::implicit {

template <class Tile>
struct WgmmaEngine : Tile {
  using T = typename Tile::T;
  using Tile::kWidth, Tile::sums;

  // meanwhile() runs while the tensor cores work.
  template <class Meanwhile>
  PYCONV_DEVICE void multiply(Stage stage, Meanwhile meanwhile) {
    constexpr int kStep = (Tile::kAcrossB ? 16 * kRowBytes : 32) / 16;
    const uint64_t b = ptx::matrix_descriptor(ptx::shared_address(stage.b), Tile::kPanelBytes);
    if constexpr (Tile::kAcrossB) {
      const uint64_t a = ptx::matrix_descriptor(ptx::shared_address(stage.a), Tile::kPanelBytes);
      overlap(sums, meanwhile, [&](int slab, int step) {
        ptx::wgmma_transposed(T{}, sums[slab], a + slab * Tile::kPanelBytes / 16 + step * kStep,
                              b + step * kStep);
      });
    } else {
      uint32_t high[4][2][4], low[4][2][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) Tile::load_a(stage, step, high[step]);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if constexpr (sizeof(T) == 4) Tile::round_a(high[step], low[step]);
        pin_all(high[step]);
        if constexpr (Tile::kMath == Math::kSplit) pin_all(low[step]);
      }
      if constexpr (Tile::kMath != Math::kSplit) {
        overlap(sums, meanwhile, [&](int slab, int step) {
          ptx::wgmma(T{}, sums[slab], high[step][slab], b + step * kStep, true);
        });
      } else {
        // Tensor cores truncate as they add, so they add only one stage, small products first.
        overlap<12>(products_, meanwhile, [&](int slab, int i) {
          const int step = i % 4, part = i / 4;
          ptx::wgmma(T{}, products_[slab], part == 0 ? low[step][slab] : high[step][slab],
                     b + step * kStep + (part == 1 ? Tile::kBBytes / 16 : 0), i > 0);
        });
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sums[i % 2][i / 2] += products_[i % 2][i / 2];
      }
    }
  }

 private:
  template <class Word, int kCount>
  PYCONV_DEVICE static void pin_all(Word (&words)[2][kCount]) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) ptx::pin(words[i % 2][i / 2]);
  }

  template <int kSteps = 4, class Meanwhile, class Issue>
  PYCONV_DEVICE static void overlap(float (&results)[2][kWidth / 2], Meanwhile meanwhile,
                                    Issue issue) {
    pin_all(results);
    ptx::wgmma_begin();
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) issue(i % 2, i / 2);
    ptx::wgmma_commit();
    meanwhile();
    ptx::wgmma_wait<0>();
    pin_all(results);
  }

  float products_[2][kWidth / 2] = {};
};

}  // namespace pyconv::cuda::implicit
