// The forward and backward-data kernel: a tile of pixels by channels, for one group and one phase.
#pragma once

#include "cuda/conv/implicit_gemm/margins.cuh"
#include "cuda/conv/implicit_gemm/repair.cuh"
#include "cuda/conv/implicit_gemm/sm80/tile.cuh"

namespace pyconv::cuda::implicit {

// The epilogue, with what it keeps in shared memory.
template <class Engine>
struct EpilogueStorage {
  using T = typename Engine::T;
  static constexpr int kWidth = Engine::kWidth;
  using Sums = Wide<T>[kWidth];  // both of the engine's sets

  Line rows[kTileRows], columns[kWidth];
  Affine<T> affines[kWidth];
  StagingTile<T, kTileRows, kWidth> staging;
  TileRepair<T, kTileRows, kWidth> repair;

  PYCONV_DEVICE static int row_of(int i) { return Engine::row(i / (kWidth / 2), i / 2 % 2); }
  PYCONV_DEVICE static int column_of(int i) { return Engine::column(i % (kWidth / 2) / 4) + i % 2; }

  template <bool kChannelsLast>
  PYCONV_DEVICE void add_staged(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i)
      sums[i] += widen(*staging.template at<kChannelsLast>(row_of(i), column_of(i)));
  }

  template <bool kChannelsLast>
  PYCONV_DEVICE void stage(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kWidth; i += 2) {
      const int row = row_of(i), column = column_of(i);
      auto pair = Pack<T, 2>::rounded([&](int j) { return sums[i + j]; });
      if constexpr (kChannelsLast) {
        pair.store(staging.template at<true>(row, column));
      } else if constexpr (sizeof(T) == 2) {
        pair.words[0] = ptx::transpose_matrix(pair.words[0]);
        pair.store(staging.template at<false>(row / 8 * 8 + column % 8, column / 8 * 8 + row % 8));
      } else {
        *staging.template at<false>(row, column) = pair[0];
        *staging.template at<false>(row, column + 1) = pair[1];
      }
    }
  }

  // It starts with a barrier.
  PYCONV_DEVICE void store(Engine& engine, typename Engine::Memory& memory, const Destination& to,
                           int first_column) {
    Sums& sums = reinterpret_cast<Sums&>(engine.sums);
    Wide<T> probe = 0;
    if (to.hazard != Hazard::kNone) {
#pragma unroll
      for (int i = 0; i < kWidth; i += 2) probe += sums[i] * sums[i + 1];
    }
    const auto sync = [] { __syncthreads(); };
    if (__syncthreads_or(!isfinite(probe))) [[unlikely]]
      repair.template run<EpilogueStorage>(to, rows, columns, first_column, sums, memory, sync);
    if (to.has_margins) [[unlikely]]
      store_margins<EpilogueStorage, kTileRows, kWidth>(to, rows, columns, sums, sync);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums[i] = affines[column_of(i)](sums[i]);
    if (to.epilogue.has_residual) [[unlikely]] {
      staging.template move<Transfer::kLoadResidual>(to, rows, columns);
      __syncthreads();
      to.channels_last ? add_staged<true>(sums) : add_staged<false>(sums);
    }
    activate_by_calls<T>(to.epilogue.activation, sums);
    __syncwarp();
    to.channels_last ? stage<true>(sums) : stage<false>(sums);
    __syncthreads();
    staging.template move<Transfer::kStore>(to, rows, columns);
  }
};

template <class Engine>
__global__ void __launch_bounds__(kThreads, Engine::kResident)
    image_product(const __grid_constant__ ImageProduct a) {
  if constexpr (Engine::kUsesTf32) ptx::assume_ampere();
  using T = typename Engine::T;
  const PatchMatrix& patches = a.patches;
  const Reuse& reuse = a.reuse;
  int row_tile = blockIdx.x;
  const int first_column = a.column_tiles.take(row_tile) * Engine::kWidth,
            group = a.groups.take(row_tile);
  const Point<int> which = a.phases.take(row_tile);
  const PatchMatrix::Phase phase = patches.phase(which);
  const int own_row = row_tile * kTileRows + threadIdx.x,
            columns_left = a.result.depth_map.count() - first_column;

  // The rows to fetch: each line of pixels, and its extra ones.
  const auto line_of = [&](int row) {
    return a.result.pixels.w.quotient(row_tile * kTileRows + row);
  };
  const int first_line = line_of(0),
            first_fetched = row_tile * kTileRows + first_line * reuse.extra();
  auto* const rows = reinterpret_cast<PatchMatrix::Part*>(
      ptx::shared_memory() + stage_count(a.stages) * (Engine::kABytes + Engine::kBStageBytes));
#pragma unroll 1
  for (int r = threadIdx.x; r < reuse.rows; r += kThreads) {
    rows[r] = patches.row(phase, first_fetched + r, first_fetched + r < patches.rows);
  }
  Engine engine;
  engine.place_pixels([&](int row) { return row + (line_of(row) - first_line) * reuse.extra(); });

  // Where the phase's taps are in a row of weights.
  int weight_offset = group * a.weights.group_stride + first_column * a.weights.row_stride,
      tap_strides[kMaxAxes];
  const int kernel[] = {a.kernel.d, a.kernel.h, a.kernel.w};
#pragma unroll
  for (int i = kMaxAxes - 1, stride = patches.chunks; i >= 0; stride *= kernel[i--]) {
    weight_offset += phase.runs[i].tap * stride;
    tap_strides[i] = patches.by_phases ? -patches.axes[i].phases.period() * stride : stride;
  }

  __syncthreads();

  // Eight lanes copy a row. A thread keeps its rows in registers if it has any to spare.
  constexpr bool kKeepsRows = sizeof(T) == 2;
  const int first = threadIdx.x / 8;
  PatchMatrix::Part own[kTileRows / 16];
  const auto read_rows = [&] {
#pragma unroll
    for (int i = 0; i < kTileRows / 16; ++i) own[i] = rows[first + 16 * i];
  };
  if constexpr (kKeepsRows) read_rows();
  int weights = 0;
  bool exists = false;
  typename Engine::Memory memory;
  run_pipeline(
      engine, memory, reuse, stage_count(a.stages), ceil_div(phase.columns, 8) * reuse.uses,
      [&](Stage stage, const auto& state) {
        if (state.use == 0) {
          const int index = 8 * state.fetch + threadIdx.x % 8;
          int tap[kMaxAxes], chunk;
          const PatchMatrix::Part column = patches.column(phase, index, tap, chunk);
          exists = index < phase.columns;
          weights = weight_offset + tap[0] * tap_strides[0] + tap[1] * tap_strides[1] +
                    tap[2] * tap_strides[2] + chunk;
          const uint32_t wanted = exists ? patches.guards : ~0u,
                         offset = column.offset + group * patches.group_stride;
          const uint32_t target = ptx::shared_address(stage.a) + swizzled(first, threadIdx.x % 8);
          const auto copy = [&](int r, PatchMatrix::Part row) {
            ptx::copy_async(target + r * kRowBytes, chunk_at(patches.data, row.offset + offset),
                            ((row.word + column.word) & patches.guards) == wanted);
          };
          if constexpr (!kKeepsRows) read_rows();
#pragma unroll
          for (int i = 0; i < kTileRows / 16; ++i) copy(16 * i, own[i]);
#pragma unroll 1
          for (int r = kTileRows; first + r < reuse.rows; r += 16) copy(r, rows[first + r]);
        }
        Engine::copy_b(stage.b, a.weights, weights + state.use * reuse.tap_step * tap_strides[2],
                       columns_left, exists);
      });

  static_assert(sizeof(EpilogueStorage<Engine>) <= epilogue_bytes(Engine::kMath, Engine::kWidth));
  auto& storage = *reinterpret_cast<EpilogueStorage<Engine>*>(ptx::shared_memory());
  __syncthreads();
  storage.rows[threadIdx.x] = row_line(a.result, which, own_row);
  if (threadIdx.x < Engine::kWidth) {
    storage.columns[threadIdx.x] =
        column_line<T>(a.result, group, first_column + threadIdx.x, storage.affines[threadIdx.x]);
  }
  storage.store(engine, memory, a.result, first_column);
}

}  // namespace pyconv::cuda::implicit
