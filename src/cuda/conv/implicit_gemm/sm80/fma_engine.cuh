// Multiplies a stage in plain float32, for cards on which three TF32 products take longer.
#pragma once

#include "cuda/conv/implicit_gemm/sm80/tile.cuh"

namespace pyconv::cuda::implicit {

template <class BlockTile>
struct FmaEngine : BlockTile {
  using BlockTile::kWidth, BlockTile::sums;

  // A thread keeps four depths of its four rows, while its columns pass by.
  PYCONV_DEVICE void multiply(Stage stage) {
#pragma unroll 2
    for (int chunk = 0; chunk < kRowBytes / 16; ++chunk) {
      Pack<float> a[4];  // by row, or by depth if the patches run across it
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = Pack<float>::load(stage.a + a_offset(stage, chunk, i));
#pragma unroll
      for (int column = 0; column < kWidth / 4; ++column) {
        const auto b = Pack<float>::load(stage.b + column / 2 * 8 * kRowBytes +
                                         swizzled(BlockTile::column(0) + column % 2, chunk));
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int depth = i / 4, row = i % 4;
          sums[row / 2][column / 2 * 4 + row % 2 * 2 + column % 2] +=
              (BlockTile::kAcrossA ? a[depth][row] : a[row][depth]) * b[depth];
        }
      }
    }
  }

 private:
  PYCONV_DEVICE int a_offset(Stage stage, int chunk, int i) const {
    if constexpr (BlockTile::kAcrossA) {
      return warp_index() * BlockTile::kPanelBytes +
             swizzled(BlockTile::panel_row(4 * chunk + i), BlockTile::row_lane());
    } else {
      return swizzled(BlockTile::patch_rows[i / 2][i % 2] + stage.shift, chunk);
    }
  }
};

}  // namespace pyconv::cuda::implicit
