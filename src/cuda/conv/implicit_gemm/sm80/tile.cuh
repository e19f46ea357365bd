// A block's tile of a product: its stages in shared memory, and the pipeline that fills them.
//
// A stage holds 128 bytes of depth from both operands, as rows of 128 bytes whose 16-byte chunks
// are swizzled. In an image product a row belongs to one pixel or one column, and runs along the
// depth. In a weight product the depth is the pixels, so a row of patches runs across it and they
// come in several panels; so does the other operand if it is 16-bit, which tensor cores can
// transpose.
//
// Each warp accumulates two strips of 16 rows by the tile's width, in the layout of mma.
#pragma once

#include "cuda/conv/implicit_gemm/epilogue.cuh"
#include "cuda/conv/implicit_gemm/sm80/arguments.h"
#include "cuda/device/long_sum.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::implicit {

PYCONV_DEVICE int lane_index() { return threadIdx.x % 32; }
PYCONV_DEVICE int warp_index() { return threadIdx.x / 32; }
PYCONV_DEVICE int swizzled(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (row & 7)) * 16;
}

PYCONV_DEVICE const void* chunk_at(const void* base, int offset) {
  return ptx::offset(static_cast<const uint4*>(base), offset);
}

// Where the operands of a step are. Pixel r's patch is `shift` rows on from its usual place.
struct Stage {
  const std::byte *a, *b;

  int shift;
};

template <Math kMathKind, int kTileWidth, bool kIsWeightProduct>
struct BlockTile {
  static constexpr Math kMath = kMathKind;
  static constexpr bool kUsesTf32 = kMath == Math::kTf32 || kMath == Math::k3xTf32;
  using T = Element<kMath>;
  static constexpr int kWidth = kTileWidth, kDepth = kRowBytes / sizeof(T);
  static constexpr bool kAcrossA = kIsWeightProduct, kAcrossB = kIsWeightProduct && sizeof(T) == 2;
  static constexpr int kPanelBytes = kDepth * kRowBytes;
  static constexpr int kABytes = kTileRows * kRowBytes;
  static constexpr int kBBytes = second_operand_bytes(kMath, kWidth, kIsWeightProduct);
  static constexpr int kBStageBytes = kBBytes * parts(kMath);
  static constexpr int kResident = resident_blocks(kMath, kWidth);

  // [strip][4 * block of 8 columns + 2 * half + column]
  Wide<T> sums[2][kWidth / 2] = {};
  using Memory = TotalsMemory<Wide<T>, Wide<T>[2][kWidth / 2]>;
  // The rows of a stage whose patches this thread reads in an image product.
  int patch_rows[2][2];

  template <class Place>
  PYCONV_DEVICE void place_pixels(Place place) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int strip = i / 2, half = i % 2;
      patch_rows[strip][half] =
          place(kMath <= Math::kFloat32 ? row(strip, half)
                                        : 64 * strip + 16 * warp_index() + lane_index() % 16);
    }
  }

  // A warp's lanes stand in 8 rows and 4 columns. Without mma, adjacent ones share a column: they
  // read columns most, and shared memory serves adjacent lanes faster from one address.
  PYCONV_DEVICE static int row_lane() {
    return kMath == Math::kFloat32 ? lane_index() % 8 : lane_index() / 4;
  }
  PYCONV_DEVICE static int column_lane() {
    return kMath == Math::kFloat32 ? lane_index() / 8 : lane_index() % 4;
  }

  // The tile's row and column for an accumulator. Patches that run across the depth are read
  // 16 bytes at a time if they cannot be transposed, which permutes the rows.
  PYCONV_DEVICE static int row(int strip, int half) {
    const int warp = warp_index(), quad = row_lane();
    if constexpr (kAcrossA && sizeof(T) == 4) return 32 * warp + 4 * quad + 2 * strip + half;
    if constexpr (kAcrossA && sizeof(T) == 8) return 32 * warp + 16 * strip + 2 * quad + half;
    return 64 * strip + 16 * warp + 8 * half + quad;
  }
  PYCONV_DEVICE static int column(int block) { return 8 * block + 2 * column_lane(); }

  // The row of a panel that holds this depth, arranged so that load_a meets no bank conflict.
  PYCONV_DEVICE static int panel_row(int depth) {
    return sizeof(T) == 4 ? depth / 8 * 8 + depth % 4 * 2 + depth / 4 % 2 : depth;
  }

  // This warp's patches for the `step`th 32 bytes of depth, as mma wants them.
  PYCONV_DEVICE void load_a(Stage stage, int step, uint32_t (&a)[2][4]) const {
    const int lane = lane_index(), warp = warp_index();

    const uint32_t address = ptx::shared_address(stage.a);
    if constexpr (kAcrossA && sizeof(T) == 4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto rows = Pack<uint32_t>::load(stage.a + warp * kPanelBytes +
                                               swizzled(8 * step + lane % 4 * 2 + i, lane / 4));
#pragma unroll
        for (int j = 0; j < 4; ++j) a[j / 2][2 * i + j % 2] = rows[j];
      }
    } else {
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) {
        ptx::load_matrices<kAcrossA>(
            a[strip],
            address + (kAcrossA
                           ? strip * kPanelBytes + swizzled(16 * step + lane / 16 * 8 + lane % 8,
                                                            2 * warp + lane / 8 % 2)
                           : swizzled(patch_rows[strip][0] + stage.shift, 2 * step + lane / 16)));
      }
    }
  }

  // Rounds float32 patches to TF32, and for Math::k3xTf32 keeps what that loses.
  PYCONV_DEVICE static void round_a(uint32_t (&high)[2][4], uint32_t (&low)[2][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = __uint_as_float(high[i / 4][i % 4]), rounded = ptx::to_tf32(value);
      high[i / 4][i % 4] = __float_as_uint(rounded);
      low[i / 4][i % 4] = __float_as_uint(value - rounded);
    }
  }

  // Starts copying this thread's share of a dense operand whose rows run along the depth: chunk
  // `offset` of each row, with `rows` of them left from the tile's first.
  PYCONV_DEVICE static void copy_b(const std::byte* stage, const DenseMatrix& b, int offset,
                                   int rows, bool exists) {
    const int first = threadIdx.x / 8;
    const uint32_t target = ptx::shared_address(stage) + swizzled(first, threadIdx.x % 8);
#pragma unroll
    for (int r = 0; r < kWidth; r += kThreads / 8) {
      const bool valid = exists && first + r < rows;
      const int at = offset + (first + r) * b.row_stride;
      ptx::copy_async(target + r * kRowBytes, chunk_at(b.data, at), valid);
      if constexpr (kMath == Math::k3xTf32) {
        ptx::copy_async(target + kBBytes + r * kRowBytes, chunk_at(b.data, at + b.low_parts),
                        valid);
      }
    }
  }
};

// Hopper always has room for the most stages, and its float64 kernels have no register to spare.
PYCONV_DEVICE int stage_count([[maybe_unused]] int planned) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return kMostStages;
#else
  return planned;
#endif
}

// Steps through the stages, all of whose patches come first. Those of one fetch serve several
// steps.
template <class Engine>
struct PipelineState {
  int stages;
  int step = 0, fetch = 0, use = 0;
  int a = 0, b = 0;  // offsets

  PYCONV_DEVICE Stage stage(const Reuse& reuse) const {
    const std::byte* memory = ptx::shared_memory();
    return {memory + a, memory + stages * Engine::kABytes + b, use * reuse.shift};
  }
  PYCONV_DEVICE void advance(const Reuse& reuse) {
    const auto next = [](int offset, int size, int end) {
      return offset + size == end ? 0 : offset + size;
    };
    ++step;
    b = next(b, Engine::kBStageBytes, stages * Engine::kBStageBytes);
    if (++use < reuse.uses) return;
    use = 0;
    ++fetch;
    a = next(a, (reuse.uses > 1 ? Reuse::kMostRows : kTileRows) * kRowBytes,
             stages * Engine::kABytes);
  }
};

// Runs `steps` steps through the engine. load(stage, state) starts the copies that fill a stage.
// Another block on the multiprocessor keeps the tensor cores busy while this one loads or finishes.
template <class Engine, class Load>
PYCONV_DEVICE void run_pipeline(Engine& engine, typename Engine::Memory& memory, const Reuse& reuse,
                                int stages, int steps, Load load) {
  // An accumulator gains each float64 or float32 product on its own, and four sums of products in a
  // 3xTF32 stage.
  constexpr int kAdditions = Engine::kMath <= Math::kFloat32  ? Engine::kDepth
                             : Engine::kMath == Math::k3xTf32 ? 4
                                                              : step_additions(Engine::kMath);
  constexpr int kRunSteps = kLongestRun<Wide<typename Engine::T>> / kAdditions;
  PipelineState<Engine> writer{stages}, reader{stages};
  const auto fill = [&] {
    if (writer.step < steps) load(writer.stage(reuse), writer);
    ptx::commit_copies();
    writer.advance(reuse);
  };
#pragma unroll 1
  while (writer.step < stages - 1) fill();
  // Carrying outside the inner loop leaves that loop all the registers.
#pragma unroll 1
  for (int end = kRunSteps;; end += kRunSteps) {
#pragma unroll 1
    for (; reader.step < min(end, steps); reader.advance(reuse)) {
      stages == 3 ? ptx::wait_for_copies<1>() : ptx::wait_for_copies<0>();
      __syncthreads();
      fill();
      if (stages == 1) {  // which has only now been filled
        ptx::wait_for_copies<0>();
        __syncthreads();
      }
      engine.multiply(reader.stage(reuse));
    }
    if (end >= steps) break;
    memory.take(engine.sums, end > kRunSteps);
  }
  if (steps > kRunSteps) memory.add_to(engine.sums);
}

}  // namespace pyconv::cuda::implicit
