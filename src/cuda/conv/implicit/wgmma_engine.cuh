// Multiplies a stage with Hopper's wgmma. Patches that must be picked row by row, rounded or split
// pass through registers; the rest are read straight from shared memory, which is faster.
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
    if constexpr (Tile::kAcrossB || !can_reuse(Tile::kMath, kWidth)) {
      multiply_in_place(stage, meanwhile);
    } else {
      multiply_from_registers(stage, meanwhile);
    }
  }

 private:
  static constexpr bool kSplit = Tile::kMath == Math::kSplit;

  // The `step`th 32 bytes of depth.
  PYCONV_DEVICE static uint64_t describe(const std::byte* tile, int step) {
    return ptx::matrix_descriptor(ptx::shared_address(tile), Tile::kPanelBytes) +
           step * (Tile::kAcrossB ? 16 * kRowBytes : 32) / 16;
  }

  template <class Meanwhile>
  PYCONV_DEVICE void multiply_in_place(Stage stage, Meanwhile meanwhile) {
    pin_all(sums);
    ptx::wgmma_begin();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      ptx::wgmma<Tile::kAcrossB>(T{}, sums[i % 2],
                                 describe(stage.a, i / 2) + i % 2 * 64 * kRowBytes / 16,
                                 describe(stage.b, i / 2));
    }
    finish(sums, meanwhile);
  }

  // Each step's patches are prepared while the step before is multiplied. Tensor cores truncate as
  // they add, so for a split they add only one stage, and the small products first.
  template <class Meanwhile>
  PYCONV_DEVICE void multiply_from_registers(Stage stage, Meanwhile meanwhile) {
    auto& results = kSplit ? products_ : sums;
    uint32_t high[4][2][4], low[4][2][4];
#pragma unroll
    for (int step = 0; step < 4; ++step) Tile::load_a(stage, step, high[step]);
    pin_all(results);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if constexpr (sizeof(T) == 4) Tile::round_a(high[step], low[step]);
      pin_all(high[step]);
      if constexpr (kSplit) pin_all(low[step]);
      ptx::wgmma_begin();
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        const uint64_t b = describe(stage.b, step);
        if constexpr (kSplit) ptx::wgmma(T{}, results[slab], low[step][slab], b, step > 0);
        ptx::wgmma(T{}, results[slab], high[step][slab], b + (kSplit ? Tile::kBBytes / 16 : 0),
                   true);
      }
    }
    if constexpr (kSplit) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        ptx::wgmma(T{}, results[i % 2], high[i / 2][i % 2], describe(stage.b, i / 2), true);
    }
    finish(results, meanwhile);
    if constexpr (kSplit) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i % 2][i / 2] += products_[i % 2][i / 2];
    }
  }

  template <class Meanwhile>
  PYCONV_DEVICE static void finish(float (&results)[2][kWidth / 2], Meanwhile meanwhile) {
    ptx::wgmma_commit();
    meanwhile();
    ptx::wgmma_wait<0>();
    pin_all(results);
  }

  template <class Word, int kCount>
  PYCONV_DEVICE static void pin_all(Word (&words)[2][kCount]) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) ptx::pin(words[i % 2][i / 2]);
  }

  float products_[2][kWidth / 2] = {};
};

}  // namespace pyconv::cuda::implicit
