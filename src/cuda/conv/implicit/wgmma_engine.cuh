// Multiplies a stage with Hopper's wgmma. 16-bit operands are read straight from shared memory;
// float32 patches pass through registers, where they are rounded or split.
#pragma once

#include "cuda/conv/implicit/tile.cuh"
#include "cuda/device/wgmma.cuh"

namespace pyconv::cuda::implicit {

template <class Tile>
struct WgmmaEngine : Tile {
  using T = typename Tile::T;
  using Tile::kWidth, Tile::sums;

  PYCONV_DEVICE static void publish() { ptx::fence_shared_for_wgmma(); }

  // meanwhile() runs while the tensor cores work.
  template <class Meanwhile>
  PYCONV_DEVICE void multiply(const std::byte* stage, Meanwhile meanwhile) {
    const uint64_t a = ptx::matrix_descriptor(ptx::shared_address(stage), Tile::kPanelBytes);
    const uint64_t b = a + Tile::kABytes / 16;
    constexpr int kStep = (Tile::kAcrossB ? 16 * kRowBytes : 32) / 16;

    if constexpr (sizeof(T) == 2) {
      overlap(sums, meanwhile, [&](int slab, int step) {
        ptx::wgmma<Tile::kAcrossB>(T{}, sums[slab], a + slab * 64 * kRowBytes / 16 + step * kStep,
                                   b + step * kStep);
      });
    } else {
      uint32_t high[4][2][4], low[4][2][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        Tile::load_a(stage, step, high[step]);
        Tile::round_a(high[step], low[step]);
        pin_all(high[step]);
        if constexpr (Tile::kMath == Math::kSplit) pin_all(low[step]);
      }
      if constexpr (Tile::kMath == Math::kTf32) {
        overlap(sums, meanwhile, [&](int slab, int step) {
          ptx::wgmma(sums[slab], high[step][slab], b + step * kStep, true);
        });
      } else {
        // Tensor cores truncate as they add, so they add only one stage, small products first.
        overlap<12>(products_, meanwhile, [&](int slab, int i) {
          const int step = i % 4, part = i / 4;
          ptx::wgmma(products_[slab], part == 0 ? low[step][slab] : high[step][slab],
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
