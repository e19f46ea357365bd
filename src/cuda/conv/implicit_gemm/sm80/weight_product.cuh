// The backward-weight kernel: a tile of patch elements by filters, for one group, summed over one
// split of the pixels.
#pragma once

#include "cuda/conv/implicit_gemm/sm80/tile.cuh"

namespace pyconv::cuda::implicit {

template <class Engine>
__global__ void __launch_bounds__(kThreads, Engine::kResident)
    weight_product(const WeightProduct a) {
  if constexpr (Engine::kUsesTf32) ptx::assume_ampere();
  using T = typename Engine::T;
  using W = Wide<T>;
  constexpr int kChunk = kPackSize<T>, kPanels = kTileRows / Engine::kDepth;
  constexpr int kWarpDepth = Engine::kDepth / 4;  // the pixels that a warp copies in each step
  const PatchMatrix& patches = a.patches;
  int split = blockIdx.x;
  const int first_filter = a.column_tiles.take(split) * Engine::kWidth;
  const int first_row = a.row_tiles.take(split) * kTileRows, group = a.groups.take(split);
  const PatchMatrix::Phase phase = patches.phase({});
  const int lane = lane_index(), filters_left = a.filters - first_filter;

  // This thread copies the same chunk of each panel, for every pixel.
  PatchMatrix::Part columns[kPanels];
  const int chunks_left = phase.columns - first_row / kChunk - lane % 8;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    int tap[kMaxAxes], chunk;
    columns[panel] = patches.column(phase, first_row / kChunk + 8 * panel + lane % 8, tap, chunk);
    columns[panel].offset += group * patches.group_stride;
  }

  const int first_step = split * a.split_steps;
  const int steps = min(a.split_steps, ceil_div(patches.rows, Engine::kDepth) - first_step);
  const DenseMatrix& y = a.gradient;
  Engine engine;
  PatchMatrix::Part own{};  // the lanes work out a pixel each, which lasts the warp several steps
  typename Engine::Memory memory;
  const int stages = stage_count(a.stages);
  run_pipeline(engine, memory, Reuse{}, stages, steps, [&](Stage stage, const auto& state) {
    const int first_pixel = (first_step + state.step) * Engine::kDepth,
              warp_depth = warp_index() * kWarpDepth;
    const int first_lane = state.step * kWarpDepth & 31;
    if (first_lane == 0) {
      const int pixel =
          first_pixel + lane / kWarpDepth * Engine::kDepth + warp_depth + lane % kWarpDepth;
      own = patches.row(phase, pixel, pixel < patches.rows);
    }
#pragma unroll
    for (int i = 0; i < kWarpDepth; i += 4) {
      const int depth = warp_depth + i + lane / 8;
      const uint32_t offset = __shfl_sync(~0u, own.offset, first_lane + i + lane / 8);
      const uint32_t word = __shfl_sync(~0u, own.word, first_lane + i + lane / 8);
      const int place = swizzled(Engine::panel_row(depth), lane % 8);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool inside = ((word + columns[panel].word) & patches.guards) == patches.guards;
        ptx::copy_async(ptx::shared_address(stage.a) + place + panel * Engine::kPanelBytes,
                        chunk_at(patches.data, offset + columns[panel].offset),
                        inside && 8 * panel < chunks_left);
      }
      if constexpr (Engine::kAcrossB) {
        const int pixel = first_pixel + depth;
        const int start = pixel * y.row_stride + group * y.group_stride + first_filter / kChunk;
#pragma unroll
        for (int panel = 0; panel < Engine::kBBytes / Engine::kPanelBytes; ++panel) {
          const int chunk = 8 * panel + lane % 8;
          if (chunk * kChunk >= Engine::kWidth) break;
          ptx::copy_async(ptx::shared_address(stage.b) + place + panel * Engine::kPanelBytes,
                          chunk_at(y.data, start + chunk),
                          pixel < patches.rows && chunk * kChunk < filters_left);
        }
      }
    }
    if constexpr (!Engine::kAcrossB) {
      int sample = first_pixel / kChunk + lane % 8;
      const bool exists = sample * kChunk < patches.rows;
      const int chunk = a.sample_chunks.take(sample);
      Engine::copy_b(
          stage.b, y,
          group * y.group_stride + first_filter * y.row_stride + sample * a.sample_stride + chunk,
          filters_left, exists);
    }
  });

  // Rows are permuted so that a thread holds a chunk's worth of neighbours, unless T is 16-bit.
  constexpr int kRun = sizeof(T) == 2 ? 1 : kChunk;
  const int patch = phase.columns * kChunk;
  W* const partials = static_cast<W*>(a.partials) +
                      (int64_t{split * a.groups + group} * a.filters + first_filter) * patch;
#pragma unroll
  for (int i = 0; i < 4; i += kRun) {
    const int row = first_row + Engine::row(i / 2, i % 2);
#pragma unroll
    for (int c = 0; c < Engine::kWidth / 4; ++c) {
      const int column = Engine::column(c / 2) + c % 2;
      if (row >= patch || column >= filters_left) continue;
      W* const target = partials + (column * patch + row);
      const auto old = a.accumulate ? Pack<W, kRun>::load(target) : Pack<W, kRun>{};
      Pack<W, kRun>::of([&](int j) {
        return old[j] + engine.sums[(i + j) / 2][c / 2 * 4 + (i + j) % 2 * 2 + c % 2];
      }).store(target);
    }
  }
}

}  // namespace pyconv::cuda::implicit
