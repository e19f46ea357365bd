// The forward and backward-data kernel: a tile of pixels by channels, for one group and one phase.
// Its results pass through shared memory, so that they leave in the order of the image's memory.
#pragma once

#include "core/conv_element.h"
#include "cuda/conv/implicit/tile.cuh"

namespace pyconv::cuda::implicit {

// Where a row or a column of the tile goes. An element exists unless the two share an `edges` bit.
// Only an axis's first and last pixels have phases outside the image: a row says which ends it is
// at, and a column at which ends it is missing.
struct alignas(8) Line {
  static constexpr uint32_t kNoRow = 1 << 6, kNoColumn = 1 << 7;
  int offset;
  uint32_t edges;
};

PYCONV_DEVICE Line row_line(const ImageProduct& a, Point<int> phase, int index) {
  const Destination& to = a.result;
  bool exists = index < to.rows;
  const Point<int> q = to.pixels.take(index);
  uint32_t edges = Line::kNoColumn;
  const auto place = [&](int q, int count, int step, int phase, int shift, int size, int bit) {
    edges |= (q == 0) << bit | (q == count - 1) << (bit + 1);
    exists &= q * step + phase - shift < size;
    return q * step + phase - shift;
  };
  const Box<int>& grid = to.pixels;
  const int pixel =
      to.size.flat({place(q.d, grid.d, to.step.d, phase.d, to.shift.d, to.size.d, 0),
                    place(q.h, grid.h, to.step.h, phase.h, to.shift.h, to.size.h, 2),
                    place(q.w, grid.w, to.step.w, phase.w, to.shift.w, to.size.w, 4)});
  return {index * to.sample_stride + pixel * to.pixel_stride, exists ? edges : Line::kNoRow};
}

// `channel` counts through all the groups.
PYCONV_DEVICE Line column_line(const ImageProduct& a, int channel, Point<int> r, bool exists) {
  const Destination& to = a.result;
  const auto missing = [](int r, int phases, int count, int shift, int size) {
    return (r < shift) | (phases > 1 && (count - 1) * phases + r - shift >= size) << 1;
  };
  const Box<int>&grid = to.pixels, &phases = to.folding.phases;
  return {channel * to.channel_stride + to.size.flat(r) * to.pixel_stride,
          Line::kNoRow | (exists ? 0 : Line::kNoColumn) |
              missing(r.d, phases.d, grid.d, to.shift.d, to.size.d) |
              missing(r.h, phases.h, grid.h, to.shift.h, to.size.h) << 2 |
              missing(r.w, phases.w, grid.w, to.shift.w, to.size.w) << 4};
}

// The element at `address` in the result, from its definition.
template <class T>
__device__ __noinline__ T recompute(const ConvProblem& p, const ConvData& data, const T* address) {
  const bool forward = p.pass == Pass::kForward;
  const T *x = static_cast<const T*>(data.x), *y = static_cast<const T*>(data.y),
          *w = static_cast<const T*>(data.w);
  const auto [n, channel, position] =
      forward ? locate(address - y, p.y_order, p.filters, p.window.outputs())
              : locate(address - x, p.x_order, p.channels, p.window.inputs());
  const double sum = forward ? forward_element(p, x, w, n, channel, position)
                             : backward_data_element(p, y, w, n, channel, position);
  return narrow<T>(data.bias ? sum + widen(static_cast<const T*>(data.bias)[channel]) : sum);
}

// The finished tile in shared memory. Its lines follow the result's innermost axis.
template <class Engine>
struct Outbox {
  using T = typename Engine::T;

  static constexpr int kWidth = Engine::kWidth, kChunk = kPackSize<T>;

  Line rows[kTileRows], columns[kWidth];
  Wide<T> biases[kWidth];
  alignas(16) T values[kTileRows * (kWidth + kChunk)];

  template <bool kChannelsLast>
  PYCONV_DEVICE T* at(int row, int column) {
    return values +
           (kChannelsLast ? row * (kWidth + kChunk) + column : column * (kTileRows + kChunk) + row);
  }

  // Returns whether this thread has a result that is not finite.
  template <bool kChannelsLast>
  PYCONV_DEVICE bool fill(const Engine& engine) {
    Wide<T> probe = 0;
#pragma unroll
    for (int block = 0; block < kWidth / 8; ++block) {
      const int column = Engine::column(block);
      const auto bias = Pack<Wide<T>, 2>::load(biases + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = Engine::row(i / 2, i % 2);
        const Wide<T>* sums = engine.sums[i / 2] + 4 * block + 2 * (i % 2);
        probe += sums[0] * sums[1];
        auto pair = Pack<T, 2>::rounded([&](int j) { return sums[j] + bias[j]; });
        if constexpr (kChannelsLast) {
          pair.store(at<true>(row, column));
        } else if constexpr (sizeof(T) == 2) {
          pair.words[0] = ptx::transpose_matrix(pair.words[0]);
          pair.store(at<false>(row / 8 * 8 + column % 8, column / 8 * 8 + row % 8));
        } else {
          *at<false>(row, column) = pair[0];
          *at<false>(row, column + 1) = pair[1];
        }
      }
    }
    return !isfinite(probe);
  }

  template <bool kChannelsLast>
  PYCONV_DEVICE void repair(const ImageProduct& a) {
#pragma unroll 1
    for (int column = 0; column < kWidth; ++column) {
      const Line row = rows[threadIdx.x];
      T& value = *at<kChannelsLast>(threadIdx.x, column);
      if (row.edges & columns[column].edges || isfinite(widen(value))) continue;
      value = recompute(a.problem, a.data,
                        static_cast<T*>(a.result.data) + (row.offset + columns[column].offset));
    }
    __syncthreads();
  }

  // Sends the elements where `own` meets every `step`th of `count` lines from `first`. Those of
  // line i are at source + i * pitch.
  template <int kSize>
  PYCONV_DEVICE static void send(const Destination& to, Line own, const Line* lines,
                                 const T* source, int pitch, int first, int step, int count) {
    constexpr int kBatch = kSize == 1 ? 8 : 4;
    using P = Pack<T, kSize>;
    T* const base = ptx::offset(static_cast<T*>(to.data), own.offset);
#pragma unroll 1
    for (; first < count; first += kBatch * step) {
      Line others[kBatch];
      P packs[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int line = first + b * step;
        others[b] = line < count ? lines[line] : Line{0, ~0u};
        packs[b] = P::load(source + min(line, count - 1) * pitch);
      }
      if (to.accumulate) {
#pragma unroll
        for (int b = 0; b < kBatch; ++b) {
          const P old =
              own.edges & others[b].edges ? P{} : P::load(ptx::offset(base, others[b].offset));
          packs[b] = P::rounded([&](int j) { return packs[b][j] + old[j]; });
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (!(own.edges & others[b].edges)) packs[b].store(ptx::offset(base, others[b].offset));
      }
    }
  }

  // A thread keeps its place along the innermost axis, and moves from line to line.
  template <bool kChannelsLast, int kSize>
  PYCONV_DEVICE void send_lines(const Destination& to) {
    constexpr int kLength = kChannelsLast ? kWidth : kTileRows, kSenders = kLength / kSize;
    const int place = threadIdx.x % kSenders * kSize;
    send<kSize>(to, (kChannelsLast ? columns : rows)[place], kChannelsLast ? rows : columns,
                values + place, kLength + kChunk, threadIdx.x / kSenders, kThreads / kSenders,
                kTileRows * kWidth / kLength);
  }

  // Channels-first, when neighbouring columns are phases of the width and so share a row's memory.
  PYCONV_DEVICE void send_interleaved(const Destination& to, int phases) {
    const int shift = __ffs(phases) - 1;
#pragma unroll 1
    for (int row = threadIdx.x >> shift; row < kTileRows; row += kThreads >> shift) {
      send<1>(to, rows[row], columns, values + row, kTileRows + kChunk, threadIdx.x & (phases - 1),
              phases, kWidth);
    }
  }

  template <bool kChannelsLast>
  PYCONV_DEVICE void deliver(const Engine& engine, const ImageProduct& a) {
    if (__syncthreads_or(fill<kChannelsLast>(engine) && a.needs_repair)) repair<kChannelsLast>(a);
    const int phases = a.result.folding.phases.w;
    if (a.result.in_chunks) {
      send_lines<kChannelsLast, kChunk>(a.result);
    } else if constexpr (kChannelsLast) {
      send_lines<true, 1>(a.result);
    } else {
      send_interleaved(a.result, min(phases & -phases, 16));
    }
  }
};

template <class Engine>
__global__ void __launch_bounds__(kThreads, Engine::kResident)
    image_product(const __grid_constant__ ImageProduct a) {
  using T = typename Engine::T;
  const PatchMatrix& patches = a.patches;
  const Reuse reuse = can_reuse(Engine::kMath, Engine::kWidth) ? a.reuse : Reuse{};
  int row_tile = blockIdx.x;
  const int first_column = a.column_tiles.take(row_tile) * Engine::kWidth,
            group = a.groups.take(row_tile);
  const Point<int> which = a.phases.take(row_tile);
  const PatchMatrix::Phase phase = patches.phase(which);
  const int own_row = row_tile * kTileRows + threadIdx.x,
            columns_left = a.result.folding.count() - first_column;

  // The rows to fetch: each line of pixels, and its extra ones.
  const auto line_of = [&](int row) {
    return a.result.pixels.w.quotient(row_tile * kTileRows + row);
  };
  const int first_line = line_of(0),
            first_fetched = row_tile * kTileRows + first_line * reuse.extra();
  auto* const rows =
      reinterpret_cast<PatchMatrix::Part*>(ptx::shared_memory() + Engine::kStagesBytes);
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
  run_pipeline(
      engine, reuse, ceil_div(phase.columns, 8) * reuse.uses, [&](Stage stage, const auto& ring) {
        if (ring.use == 0) {
          const int index = 8 * ring.fetch + threadIdx.x % 8;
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
        Engine::copy_b(stage.b, a.weights, weights + ring.use * reuse.tap_step * tap_strides[2],
                       columns_left, exists);
      });

  static_assert(sizeof(Outbox<Engine>) <= Engine::kStagesBytes);
  auto& outbox = *reinterpret_cast<Outbox<Engine>*>(ptx::shared_memory());
  __syncthreads();
  outbox.rows[threadIdx.x] = row_line(a, which, own_row);
  if (threadIdx.x < Engine::kWidth) {
    const bool exists = int(threadIdx.x) < columns_left;
    const FoldedChannel folded = a.result.folding.split(first_column + threadIdx.x);
    const int channel = group * a.result.folding.channels + folded.channel;
    outbox.columns[threadIdx.x] = column_line(a, channel, folded.phase, exists);
    outbox.biases[threadIdx.x] =
        exists && a.result.bias ? widen(static_cast<const T*>(a.result.bias)[channel]) : 0;
  }
  __syncthreads();
  if (a.result.channels_last) {
    outbox.template deliver<true>(engine, a);
  } else {
    outbox.template deliver<false>(engine, a);
  }
}

}  // namespace pyconv::cuda::implicit
