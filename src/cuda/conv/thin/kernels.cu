// The kernels of `thin`. arguments.h has the overview.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/thin/arguments.h"
#include "cuda/device/block.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::thin {
namespace {

// ---- Forward and backward-data ----

// A block's columns.
struct Tile {
  int group, first, count;
};

template <class T>
using Weights = Pack<Wide<T>, kColumns>;  // of one tap and one channel of the source
template <class T>
using Sums = Pack<Wide<T>, kParts>;  // of one column

template <class T>
PYCONV_DEVICE Weights<T>* staged_weights() {
  return shared<Weights<T>>(kStagedSums * sizeof(Wide<T>));
}

template <class T>
PYCONV_DEVICE void stage_weights(const ImageArguments& a, Tile tile) {
  const T* const first =
      static_cast<const T*>(a.weights) + tile.group * a.by_group + tile.first * a.by_column;
#pragma unroll 2
  for (int i = threadIdx.x; i < a.patch * kColumns; i += kThreads) {
    int tap = i / kColumns;
    const int k = a.depth.take(tap), c = i % kColumns;
    staged_weights<T>()[i / kColumns].words[c] =
        c < tile.count ? widen(first[c * a.by_column + k * a.by_depth + tap * a.by_tap]) : 0;
  }
  __syncthreads();
}

// The taps along an axis that lie inside the source for any of a thread's pixels.
PYCONV_DEVICE TapRun run_of(const Reach& axis, bool backward, int i, int part_step, int length) {
  const TapRun run =
      backward ? axis.readers.readers(i) : TapRun{i * axis.stride - axis.before, 0, axis.kernel};
  const int reach = (kParts - 1) * part_step;
  const Range<int> inside =
      axis.source_step.steps_inside(run.source + reach, run.count, length + reach);
  return {run.source + inside.begin * axis.source_step, run.tap + inside.begin * axis.tap_step,
          inside.size()};
}

// Adds a tap's terms to the sums of the first `parts` pixels.
template <class T>
PYCONV_DEVICE void add_tap(const ImageArguments& a, const T* sample, Point<int> at, int tap,
                           int parts, Sums<T> (&sums)[kColumns]) {
  const Point<int>& step = a.source_step.pixel;
  bool is_term[kParts];
#pragma unroll
  for (int r = 0; r < kParts; ++r) {
    is_term[r] = (r < parts) &
                 a.source.size.contains({at.d + r * step.d, at.h + r * step.h, at.w + r * step.w});
  }
  const T* sources[kParts];
#pragma unroll
  for (int r = 0; r < kParts; ++r)
    sources[r] = ptx::offset(sample, a.source.offset(0, 0, at) + r * a.source_step.offset);
  const Weights<T>* weights = staged_weights<T>() + tap * a.depth;

#pragma unroll 1
  for (int first = 0; first < a.depth; first += kBatch) {
    T values[kBatch][kParts];
#pragma unroll
    for (int k = 0; k < kBatch && first + k < a.depth; ++k) {
#pragma unroll
      for (int r = 0; r < kParts; ++r) {
        if (is_term[r]) values[k][r] = *ptx::offset(sources[r], (first + k) * a.source.channel);
      }
    }
#pragma unroll
    for (int k = 0; k < kBatch && first + k < a.depth; ++k) {
      const Weights<T> own = *weights++;
#pragma unroll
      for (int r = 0; r < kParts; ++r) {
#pragma unroll
        for (int c = 0; c < kColumns; ++c) {
          if (is_term[r]) sums[c].words[r] += widen(values[k][r]) * own[c];
        }
      }
    }
  }
}

// The sums go through shared memory, so that neighbouring lanes store neighbouring elements.
// `offset` is that of this lane's first pixel, in the tile's first column.
template <class T>
PYCONV_DEVICE void store_tile(const ImageArguments& a, Tile tile, int offset, int parts,
                              const Sums<T> (&sums)[kColumns]) {
  const int lane = threadIdx.x % 32;
  Sums<T>* const staged = shared<Sums<T>>(0) + threadIdx.x / 32 * kColumns * kStagedLanes;
  __syncwarp();
#pragma unroll
  for (int c = 0; c < kColumns; ++c) staged[c * kStagedLanes + lane] = sums[c];
  __syncwarp();
#pragma unroll 1
  for (int turn = 0; turn < a.tile_columns; ++turn) {
    int owner = lane, c = turn;
    if (a.result.channel == 1) owner += 32 * turn, c = a.tile_columns.take(owner);
    const int first = __shfl_sync(~0u, offset, owner), count = __shfl_sync(~0u, parts, owner);
    if (c >= tile.count) continue;
    Sums<T> own = staged[c * kStagedLanes + owner];
    store_results(a.epilogue, tile.group * a.columns + tile.first + c, own.words,
                  ptx::offset(static_cast<T*>(a.result.data), first + c * a.result.channel),
                  a.result_step, (1u << count) - 1);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 3 : 6)
    make_pixels(const __grid_constant__ ImageArguments a) {
  int block = blockIdx.x;
  const int first_column = a.column_tiles.take(block) * a.tile_columns;
  const Tile tile{a.groups.take(block), first_column,
                  min(a.columns - first_column, int{a.tile_columns})};
  stage_weights<T>(a, tile);

#pragma unroll 1
  for (int first = block * kThreads; first < a.part_pixels; first += a.pixel_step) {
    int n = first + threadIdx.x;
    const bool exists = n < a.part_pixels;
    const Point<int> at = a.part.take(n);
    const int cut = a.cut_axis == 0 ? n : a.cut_axis == 1 ? at.d : a.cut_axis == 2 ? at.h : at.w;
    const int parts = a.part_length.steps_inside(cut, exists ? kParts : 0, a.cut_length).end;
    const Point<int>& step = a.source_step.pixel;
    const TapRun d = run_of(a.d, a.backward, at.d, step.d, a.source.size.d),
                 h = run_of(a.h, a.backward, at.h, step.h, a.source.size.h),
                 w = run_of(a.w, a.backward, at.w, step.w, a.source.size.w);
    const T* const sample = ptx::offset(static_cast<const T*>(a.source.data),
                                        a.source.offset(n, tile.group * a.depth, {}));

    Sums<T> sums[kColumns] = {};
    Point<int> u{};
#pragma unroll 1
    for (int left = parts > 0 ? d.count * h.count * w.count : 0; left > 0; --left) {
      const int line = (d.tap + u.d * a.d.tap_step) * a.h.kernel + h.tap + u.h * a.h.tap_step;
      add_tap(a, sample,
              {d.source + u.d * a.d.source_step, h.source + u.h * a.h.source_step,
               w.source + u.w * a.w.source_step},
              line * a.w.kernel + w.tap + u.w * a.w.tap_step, parts, sums);
      if (++u.w == w.count) u.w = 0, ++u.h;
      if (u.h == h.count) u.h = 0, ++u.d;
    }
    store_tile<T>(a, tile, a.result.offset(n, tile.group * a.columns + tile.first, at), parts,
                  sums);
  }
}

// ---- Backward-weight ----

// Returns the total of sums[lane] over the warp. In each round a lane keeps half of its sums.
template <class W>
PYCONV_DEVICE W scatter_totals(W (&sums)[32]) {
  static_for<5>([&]<int kRound>() {
    constexpr int kHalf = 16 >> kRound;
    const bool is_upper = threadIdx.x & kHalf;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const W low = sums[i], high = sums[i + kHalf];
      sums[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, kHalf);
    }
  });
  return sums[0];
}

// The first `count` channels from `offset`, and then zeros.
template <class T, int kCount>
PYCONV_DEVICE void load_channels(const Image& image, int offset, int count, T (&values)[kCount]) {
  const T* const first = ptx::offset(static_cast<const T*>(image.data), offset);
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    values[i] = i < count ? *ptx::offset(first, i * image.channel) : T{};
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 3 : 6)
    correlate_pixels(const __grid_constant__ WeightArguments a) {
  const int lane = threadIdx.x % 32;
  int split = blockIdx.x * kWarps + threadIdx.x / 32;
  if (split >= a.warps) return;
  const int channel = a.channel_tiles.take(split) * kDepth;
  const int filter = a.filter_tiles.take(split) * kColumns;
  const Point<int> tap = a.kernel.take(split);
  const int group = a.groups.take(split);

  Wide<T> sums[kColumns * kDepth] = {};
  const int begin = split * a.split_pixels, end = min(begin + a.split_pixels, a.pixels);
#pragma unroll 1
  for (int first = begin + lane; first < end; first += 32 * kBatch) {
    T x[kBatch][kDepth], y[kBatch][kColumns];
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      int n = first + 32 * k;
      const bool exists = n < end;
      const Point<int> o = a.y.size.take(n);
      const auto& [d, h, w] = a.window;
      const Point<int> i{d.source(o.d, tap.d), h.source(o.h, tap.h), w.source(o.w, tap.w)};
      const bool is_term = exists & a.x.size.contains(i);
      load_channels(a.x, a.x.offset(n, group * a.channels + channel, i),
                    is_term ? a.channels - channel : 0, x[k]);
      load_channels(a.y, a.y.offset(n, group * a.filters + filter, o),
                    is_term ? a.filters - filter : 0, y[k]);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
#pragma unroll
      for (int i = 0; i < kColumns * kDepth; ++i)
        sums[i] += widen(y[k][i / kDepth]) * widen(x[k][i % kDepth]);
    }
  }

  const Wide<T> total = scatter_totals(sums);
  const int f = filter + lane / kDepth, c = channel + lane % kDepth;
  if (f >= a.filters || c >= a.channels) return;
  const int64_t row = (int64_t{split} * a.groups + group) * a.filters + f;
  static_cast<Wide<T>*>(
      a.partials)[row * a.by_filter + c * a.by_channel + a.kernel.flat(tap) * a.by_tap] = total;
}

}  // namespace

void launch_images(DType dtype, const ImageArguments& a, const Context& context) {
  const int blocks = a.pixel_step / kThreads * a.column_tiles * a.groups;
  with_float_type(dtype, [&]<class T>() {
    const int bytes = (kStagedSums + a.patch * kColumns) * sizeof(Wide<T>);
    launch(make_pixels<T>, {blocks, kThreads, bytes}, context, a);
  });
}

void launch_weights(DType dtype, const WeightArguments& a, const Context& context) {
  with_float_type(dtype, [&]<class T>() {
    launch(correlate_pixels<T>, {ceil_div(a.warps, kWarps), kThreads}, context, a);
  });
}

}  // namespace pyconv::cuda::thin
