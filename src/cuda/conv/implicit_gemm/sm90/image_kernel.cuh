// Hopper's forward and backward-data kernel.
//
// Layout   a tile is kPixels pixels of one phase, by 64 or 128 columns of one group. The pixels
//          are wgmma's N, since a long N reads the least shared memory.
// Threads  blocks are persistent, and take every gridDim.x-th tile. There are two consumer
//          warpgroups. Cooperative ones share each tile, which halves the fetching of pixels. In
//          ping-pong they take tiles in turn, so that one's epilogue runs while the other
//          multiplies.
#pragma once

#include "cuda/conv/implicit_gemm/sm90/image_epilogue.cuh"

namespace pyconv::cuda::implicit {

// Named barriers, one of each for each consumer.
inline constexpr int kOwnBarrier = 1, kTurnBarrier = 3;

struct WorkTile {
  int first_row, first_column, first_channel, group;
  Point<int> phase;
  TapRun runs[kMaxAxes];

  PYCONV_DEVICE WorkTile(const ImageArguments& a, int index, int pixels) {
    first_channel = a.splits.take(index) * a.split_channels;
    int column = a.column_tiles.take(index);
    group = a.groups.take(index);
    int which = a.phase_count.take(index);
    first_row = index * pixels;
    // Phases and column tiles differ in size, so each wave deals them out differently.
    const int wave = a.row_tiles_per_wave.quotient(index);
    column += wave, which += wave;
    first_column = a.column_tiles.take(column) * (a.cooperative ? 2 * kWgmmaM : kWgmmaM);
    phase = a.phases.take(which);

    const Raster& r = a.patches;
    runs[0] = a.by_phases ? a.phase_taps[0].readers(phase.d) : TapRun{r.corner.d, 0, r.kernel.d};
    runs[1] = a.by_phases ? a.phase_taps[1].readers(phase.h) : TapRun{r.corner.h, 0, r.kernel.h};
    runs[2] = a.by_phases ? a.phase_taps[2].readers(phase.w) : TapRun{r.corner.w, 0, r.kernel.w};
    if (a.skips_padding) skip_padding(a, pixels);
  }

  // A tile within one sample covers a range of layers, and one within a layer a range of lines.
  PYCONV_DEVICE void skip_padding(const ImageArguments& a, int pixels) {
    const Raster& r = a.patches;
    int first_sample = first_row, last_sample = min(first_row + pixels, a.result.rows) - 1;
    const Point<int> first = r.grid.take(first_sample), last = r.grid.take(last_sample);
    const auto clip = [&](int axis, int low, int high) {
      TapRun& run = runs[axis];
      const auto& [length, tap_step] = a.skipping[axis];
      const Range<int> steps =
          tap_step.steps_inside(run.source + high, run.count, length + high - low);
      run.source += steps.begin * tap_step;
      run.tap += steps.begin * (a.by_phases ? -a.phase_taps[axis].period() : 1);
      run.count = steps.size();
    };
    if (first_sample != last_sample) return;
    clip(0, first.d * r.step.d, last.d * r.step.d);
    if (first.d == last.d) clip(1, first.h * r.step.h, last.h * r.step.h);
  }

  // Where step u of the runs reads, from the raster's corner.
  PYCONV_DEVICE Point<int> offset(const Raster& r, Point<int> u) const {
    return {runs[0].source - r.corner.d + u.d * r.tap_step.d,
            runs[1].source - r.corner.h + u.h * r.tap_step.h,
            runs[2].source - r.corner.w + u.w * r.tap_step.w};
  }

  // Calls fetch(u, channel) for each fetch of pixels, whose first tap is step u of the runs.
  template <class Fetch>
  PYCONV_DEVICE void for_each_fetch(const ImageArguments& a, int row_channels, Fetch fetch) const {
    const int residues = min(runs[2].count, a.reuse.fetches);
    const int end = min(first_channel + a.split_channels, a.patches.channels);
    PYCONV_ROLLED for (int channel = first_channel; channel < end; channel += row_channels) {
      PYCONV_ROLLED for (int d = 0; d < runs[0].count; ++d) {
        PYCONV_ROLLED for (int h = 0; h < runs[1].count; ++h) {
          PYCONV_ROLLED for (int w = 0; w < residues; ++w) fetch(Point<int>{d, h, w}, channel);
        }
      }
    }
  }
};

// ---- Producer and transform warps ----

// One thread can feed both pipelines only in 3xTF32, whose products are slow.
template <Math kMath, int kPixels, bool kLoadsPixels, bool kLoadsWeights>
PYCONV_DEVICE void produce(const ImageArguments& a) {
  const Raster& r = a.patches;
  const int weight_bytes = a.weight_pipeline.stage_bytes / parts(kMath);
  PipelineState pixels(a.pixel_pipeline, 0), weights(a.weight_pipeline, 1);
  PYCONV_ROLLED for (int index = blockIdx.x; index < a.tiles; index += gridDim.x) {
    const WorkTile tile(a, index, kPixels);
    int n = tile.first_row;
    const Point<int> start = start_of_run(r, n);
    const int first_tap = r.kernel.flat({tile.runs[0].tap, tile.runs[1].tap, tile.runs[2].tap});
    const int last =
        tile.first_column + (a.cooperative ? 2 * kWgmmaM : kWgmmaM) >= a.result.depth_map.count();
    tile.for_each_fetch(a, r.row_bytes / element_size(kMath), [&](Point<int> u, int channel) {
      if constexpr (kLoadsPixels) {
        pixels.wait(PipelineState::kEmpty);
        ptx::arrive_expecting(pixels.barrier(PipelineState::kFull), a.fetched_rows * r.row_bytes);
        ptx::load_pixels(pixels.address(), pixels.barrier(PipelineState::kFull), r.map, r.axes, n,
                         start, tile.offset(r, u), tile.group * r.channels + channel);
        pixels.advance();
      }
      if constexpr (kLoadsWeights) {
        const int line = first_tap + u.d * a.tap_stride.d + u.h * a.tap_stride.h;
        PYCONV_ROLLED for (; u.w < tile.runs[2].count; u.w += a.reuse.period, weights.advance()) {
          const int tap = line + u.w * a.tap_stride.w;
          const uint32_t barrier = weights.barrier(PipelineState::kFull);
          weights.wait(PipelineState::kEmpty);
          if (element_size(kMath) == 2 && a.transposed) {
            constexpr int kBoxBytes = kWgmmaM * 128;
            const bool has_two =
                a.cooperative && tile.first_column + kWgmmaM < a.result.depth_map.count();
            ptx::arrive_expecting(barrier, has_two ? 2 * kBoxBytes : kBoxBytes);
#pragma unroll
            for (int i = 0; i < 1 + has_two; ++i) {
              ptx::load_box(weights.address() + i * kBoxBytes, barrier, a.weights.maps[0],
                            tile.first_column + i * kWgmmaM, channel,
                            a.last_tap ? a.last_tap - tap : tap, tile.group);
            }
            continue;
          }
          ptx::arrive_expecting(barrier, a.weights.bytes[last] * parts(kMath));
#pragma unroll
          for (int part = 0; part < parts(kMath); ++part) {
            ptx::load_box(weights.address() + part * weight_bytes, barrier, a.weights.maps[last],
                          tap * r.channels + channel, tile.first_column, tile.group, part);
          }
        }
      }
    });
  }
}

template <int kPixels>
PYCONV_DEVICE void transform_pixels(const ImageArguments& a) {
  PipelineState pixels(a.pixel_pipeline, 0);
  PYCONV_ROLLED for (int index = blockIdx.x; index < a.tiles; index += gridDim.x) {
    WorkTile(a, index, kPixels).for_each_fetch(a, a.patches.row_bytes / 4, [&](Point<int>, int) {
      pixels.wait(PipelineState::kFull);
      add_low_parts<kPixels <= 128 ? 11 : 6>(pixels.data(), a.fetched_rows * a.patches.row_bytes,
                                             a.pixel_pipeline.stage_bytes / 2);
      pixels.finish_transform();
      pixels.advance();
    });
  }
}

// ---- Consumer warpgroups ----

template <Math kMath, int kPixels>
class Consumer {
  using T = Element<kMath>;
  static constexpr bool k3xTf32 = kMath == Math::k3xTf32;
  using Epilogue = WarpgroupEpilogue<T, kPixels>;
  using Sums = typename Epilogue::Sums;

  // Where the other warpgroup's turn ended.
  struct Handover {
    PipelineState::Place pixels, weights;
  };
  static_assert(sizeof(Epilogue) <= ImageArguments::kEpilogueBytes);

 public:
  PYCONV_DEVICE Consumer(const ImageArguments& a, int index)
      : a_(a), index_(index), pixels_(a.pixel_pipeline, 0), weights_(a.weight_pipeline, 1) {}

  PYCONV_DEVICE void run() {
    const int step = gridDim.x, own_column = a_.cooperative ? index_ * kWgmmaM : 0;
    PYCONV_ROLLED for (int index = blockIdx.x + (a_.cooperative ? 0 : index_ * step);
                       index < a_.tiles; index += a_.cooperative ? step : 2 * step) {
      const WorkTile tile(a_, index, kPixels);
      if (!a_.cooperative && index >= step) take_turn();
      Sums sums = {};
      ptx::pin(sums);
      TotalsMemory<float, Sums> memory;
      Totals totals(memory);
      multiply(tile, own_column, sums, totals);
      if (!a_.cooperative && index + step < a_.tiles) pass_turn();
      const Destination& to = a_.result;
      const int first_column = tile.first_column + own_column;
      epilogue().locate(to, tile.phase, tile.group, tile.first_row, first_column);
      ptx::wgmma_wait<0>();
      ptx::pin(sums);
      release_held();
      totals.add_to(sums);
      if (a_.splits > 1) [[unlikely]] {
        store_partials(sums, index);
        continue;
      }
      PYCONV_ROLLED for (int i = 0; i < a_.finished_splits; ++i)
          add_partials(sums, index * a_.finished_splits + i);
      epilogue().store(to, sums, first_column, memory, kOwnBarrier + index_,
                       [&] { return WorkTile(a_, __shfl_sync(~0u, index, 0), kPixels); });
    }
  }

 private:
  PYCONV_DEVICE Epilogue& epilogue() const {
    return *reinterpret_cast<Epilogue*>(ptx::shared_memory() + kBarrierBytes +
                                        index_ * ImageArguments::kEpilogueBytes);
  }
  // They follow the barriers.
  PYCONV_DEVICE static Handover& handover(int index) {
    return reinterpret_cast<Handover*>(ptx::shared_memory() + kBarrierBytes)[index - 2];
  }

  // A thread's partial sums are packs, a warpgroup's worth apart.
  PYCONV_DEVICE Pack<float>* partials(int tile) const {
    const int part = a_.cooperative ? 2 * tile + index_ : tile;
    return reinterpret_cast<Pack<float>*>(a_.partials) + part * (kPixels / 8 * ptx::kWarpgroup) +
           threadIdx.x % ptx::kWarpgroup;
  }
  PYCONV_DEVICE void store_partials(const Sums& sums, int tile) const {
#pragma unroll
    for (int i = 0; i < kPixels / 8; ++i)
      partials(tile)[i * ptx::kWarpgroup] = Pack<float>::of([&](int j) { return sums[4 * i + j]; });
  }
  PYCONV_DEVICE void add_partials(Sums& sums, int tile) const {
#pragma unroll
    for (int i = 0; i < kPixels / 8; ++i) {
      const Pack<float> terms = partials(tile)[i * ptx::kWarpgroup];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[4 * i + j] += terms[j];
    }
  }

  PYCONV_DEVICE void take_turn() {
    ptx::sync(kTurnBarrier + index_, 2 * ptx::kWarpgroup);
    const auto uniform = [](PipelineState::Place p) {
      return PipelineState::Place{__shfl_sync(~0u, p.stage, 0), __shfl_sync(~0u, p.parity, 0)};
    };
    pixels_.place = uniform(handover(index_).pixels);
    weights_.place = uniform(handover(index_).weights);
  }
  PYCONV_DEVICE void pass_turn() const {
    Handover& other = handover(1 - index_);
    if (threadIdx.x % ptx::kWarpgroup == 0)
      other.pixels = pixels_.place, other.weights = weights_.place;
    ptx::signal(kTurnBarrier + 1 - index_, 2 * ptx::kWarpgroup);
  }

  // Frees the stages that the last products read.
  PYCONV_DEVICE void release_held() {
    if (ptx::elect()) {
      if (held_weights_) ptx::arrive(held_weights_);
      if (held_pixels_) ptx::arrive(held_pixels_);
    }
    held_weights_ = held_pixels_ = 0;
  }

  // The last products may still be running on return.
  PYCONV_DEVICE void multiply(const WorkTile& tile, int own_column, Sums& sums,
                              Totals<float, Sums>& totals) {
    const int row_bytes = a_.patches.row_bytes;
    constexpr auto kReady = k3xTf32 ? PipelineState::kTransformed : PipelineState::kFull;
    Sums products = {};  // of one 3xTF32 stage
    const bool idle = tile.first_column + own_column >= a_.result.depth_map.count();
    tile.for_each_fetch(a_, row_bytes / sizeof(T), [&](Point<int> u, int channel) {
      make_room(totals, sums, a_.most_uses);
      int left = idle ? 0 : a_.span - channel * int{sizeof(T)};
      uint64_t b = ptx::matrix_descriptor(pixels_.address(), 0, row_bytes);
      pixels_.wait(kReady);
      PYCONV_ROLLED for (; u.w < tile.runs[2].count; weights_.advance()) {
        const uint64_t a = ptx::matrix_descriptor(
            weights_.address() + own_column * a_.weight_row_bytes, 0, a_.weight_row_bytes);
        weights_.wait(PipelineState::kFull);
        add_products(sums, products, a, b, left);
        if constexpr (!k3xTf32) release_held();
        u.w += a_.reuse.period;
        b += unsigned(a_.reuse.shift * row_bytes) / 16;
        left -= a_.span_step;
        held_weights_ = weights_.barrier(PipelineState::kEmpty);
        held_pixels_ = u.w < tile.runs[2].count ? 0 : pixels_.barrier(PipelineState::kEmpty);
        if constexpr (k3xTf32) release_held();
      }
      pixels_.advance();
    });
  }

  // Takes up to 128 `bytes` of depth. Returns once the products before these are done; in 3xTF32,
  // once these are.
  PYCONV_DEVICE void add_products(Sums& sums, Sums& products, uint64_t a, uint64_t b, int bytes) {
    // A branch among a batch of products would make the compiler wait for each one.
    const auto with_steps = [&](auto batch) {
      bytes > 3 * kStepBytes   ? batch.template operator()<4>()
      : bytes > 2 * kStepBytes ? batch.template operator()<3>()
      : bytes > kStepBytes     ? batch.template operator()<2>()
      : bytes > 0              ? batch.template operator()<1>()
                               : void();
    };
    constexpr int kStep = kStepBytes / 16;
    if constexpr (k3xTf32) {
      // Tensor cores truncate as they add, so they add only these, and the small products first.
      const int a_low = a_.weight_pipeline.stage_bytes / 32,
                b_low = a_.pixel_pipeline.stage_bytes / 32;
      with_steps([&]<int kSteps>() {
        ptx::pin(products);
        ptx::wgmma_begin();
#pragma unroll
        for (int i = 0; i < kSteps * kStep; i += kStep) {
          ptx::wgmma(T{}, products, a + a_low + i, b + i, i > 0);
          ptx::wgmma(T{}, products, a + i, b + b_low + i);
        }
#pragma unroll
        for (int i = 0; i < kSteps * kStep; i += kStep) ptx::wgmma(T{}, products, a + i, b + i);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(products);
      });
#pragma unroll
      for (int i = 0; i < kPixels / 2; ++i) sums[i] += products[i];
    } else if (sizeof(T) == 2 && a_.transposed && bytes > 0) {
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::wgmma<sizeof(T) == 2>(T{}, sums, a + i * 128, b + i * kStep);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    } else {
      with_steps([&]<int kSteps>() {
        ptx::wgmma_begin();
#pragma unroll
        for (int i = 0; i < kSteps * kStep; i += kStep) ptx::wgmma(T{}, sums, a + i, b + i);
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
      });
    }
  }

  const ImageArguments& a_;
  const int index_;
  PipelineState pixels_, weights_;
  uint32_t held_pixels_ = 0, held_weights_ = 0;  // barriers
};

template <Math kMath, int kPixels>
__global__ void __launch_bounds__(3 * ptx::kWarpgroup, 1)
    image_kernel(const __grid_constant__ ImageArguments a) {
  constexpr int kRegisters = 168, kFewRegisters = kPixels <= 128 ? 88 : 40;
  const int warp = ptx::uniform_warp_index();
  if (warp == 0) {
    PipelineState(a.pixel_pipeline, 0).initialize(a.cooperative ? 8 : 4);
    PipelineState(a.weight_pipeline, 1).initialize(a.cooperative ? 8 : 4);
    ptx::prefetch(a.patches.map);
    ptx::prefetch(a.weights.maps[0]);
  }
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  if (warp < 4) {
    ptx::shrink_registers<kFewRegisters>();
    if constexpr (kMath == Math::k3xTf32) {
      if (warp > 0) transform_pixels<kPixels>(a);
      if (warp == 0 && ptx::elect()) produce<kMath, kPixels, true, true>(a);
    } else {
      if (warp == 0 && ptx::elect()) produce<kMath, kPixels, true, false>(a);
      if (warp == 1 && ptx::elect()) produce<kMath, kPixels, false, true>(a);
    }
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
    }
  });
}

}  // namespace pyconv::cuda::implicit
