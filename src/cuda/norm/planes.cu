// Layer and RMS norm across the planes of a channels-first image, in one trip to memory.
//
// Layout   a matrix is a sample, with a channel to a row, so each column is a set.
// Threads  a block walks down a strip of columns for its sums, and again for its results. The strip
//          is narrow enough to be still in cache.
#include "cuda/launch.cuh"
#include "cuda/norm/columns.cuh"
#include "cuda/norm/merge.h"

namespace pyconv::cuda::norm {
namespace {

constexpr int kBackwardBlocks = 2;  // on a multiprocessor
constexpr int kStripBytes = 64 << 10;

struct Arguments : Call {
  Columns columns;
  int64_t strips, steps;
  void* partials;
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 3) forward(const __grid_constant__ Arguments a) {
  using R = Wide<T>;
  __shared__ Moments<R> shared[kThreads * kSize];
  const ColumnWalk<T, kSize> walk(a.columns, blockIdx.x);
  Moments<R> moments[kSize] = {};
#pragma unroll 1
  for (int64_t index = 0; index < a.steps; ++index) walk.add(moments, a, walk.step(index));
  sum_rows(moments, kSize, walk, shared);

  R mean[kSize], rstd[kSize];
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    const Statistics<R> total(a, shared[j * walk.lanes + walk.lane]);
    mean[j] = total.mean, rstd[j] = total.rstd;
    if (walk.row_lane == 0 && walk.rows > 0)
      store_statistics<T>(a, walk.pack * kSize + j, mean[j], rstd[j]);
  }
#pragma unroll 1
  for (int64_t index = a.steps - 1; index >= 0; --index) {
    const auto step = walk.step(index);
    const auto x = walk.load(a.x, step), residual = walk.load(a.residual, step);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= step.size) break;
      const int64_t channel = walk.row(step, i);
      const R weight = weight_of<T>(a, channel)[0], bias = bias_of<T>(a, channel)[0];
      store_y(a, walk.offset(step, i), residual[i],
              [&](int j) { return fma((x[i][j] - mean[j]) * rstd[j], weight, bias); });
    }
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    backward(const __grid_constant__ Arguments a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  __shared__ Sums shared[kThreads * kSize];
  Sums* const partials = static_cast<Sums*>(a.partials) + blockIdx.x * a.columns.rows;
#pragma unroll 1
  for (int64_t strip = blockIdx.x; strip < a.strips; strip += gridDim.x) {
    const ColumnWalk<T, kSize> walk(a.columns, strip);
    R mean[kSize], rstd[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      mean[j] = walk.rows > 0 && a.centres ? statistic<T>(a.mean, walk.pack * kSize + j) : 0;
      rstd[j] = walk.rows > 0 ? statistic<T>(a.rstd, walk.pack * kSize + j) : 0;
    }
    // Calls use(channel, offset, exists, weight, normalised x, gradient) for each pack of a step,
    // in every thread.
    const auto for_each_gradient = [&](int64_t index, auto use) {
      const auto step = walk.step(index);
      const auto dy = walk.load(a.dy, step), x = walk.load(a.x, step);
      const auto source = walk.load(slope_source(a), step);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int64_t channel = walk.row(step, i), known = i < step.size ? channel : 0;
        const R weight = weight_of<T>(a, known)[0];
        const R bias = a.activation ? bias_of<T>(a, known)[0] : 0;
        const auto normal =
            Pack<R, kSize>::of([&](int j) { return (x[i][j] - mean[j]) * rstd[j]; });
        use(channel, walk.offset(step, i), i < step.size, weight, normal,
            gradient(a, dy[i], source[i], [&](int j) { return fma(normal[j], weight, bias); }));
      }
    };

    Sums means[kSize] = {};
    const auto add = [&](int64_t channel, int64_t, bool exists, R weight, auto normal, auto g) {
      Sums of_channel{};
#pragma unroll
      for (int j = 0; j < kSize && exists; ++j)
        means[j].add(g[j] * weight, normal[j]), of_channel.add(g[j], normal[j]);
      if (!a.partials) return;
      of_channel = sum_lanes(of_channel, walk.lanes);
      if (walk.lane == 0 && exists) add_to(partials + channel, of_channel, strip == blockIdx.x);
    };
#pragma unroll 1
    for (int64_t index = 0; index < a.steps; ++index) for_each_gradient(index, add);
    __syncthreads();
    sum_rows(means, kSize, walk, shared);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      means[j] = shared[j * walk.lanes + walk.lane] * a.inverse_size;
      if (!a.centres) means[j].plain = 0;
    }

    const auto write = [&](int64_t, int64_t offset, bool exists, R weight, auto normal, auto g) {
      if (exists && a.dx) {
        store<T, kSize>(a.dx, offset, [&](int j) {
          return rstd[j] * (g[j] * weight - means[j].plain - normal[j] * means[j].with_x);
        });
      }
      if (exists && a.dresidual) store<T, kSize>(a.dresidual, offset, [&](int j) { return g[j]; });
    };
#pragma unroll 1
    for (int64_t index = a.steps - 1; index >= 0; --index) for_each_gradient(index, write);
  }
}

Columns tile(const NormProblem& p) {
  const int size = pack_size(p, p.pixels);
  Columns c{p.channels, p.pixels, p.sets() / size, 32};
  const auto is_too_wide = [&] {
    return c.lanes * size * size_of(p.dtype) * p.channels > kStripBytes ||
           c.strips() < 2 * p.device.multiprocessors;
  };
  while (c.lanes * size * size_of(p.dtype) > 64 && is_too_wide()) c.lanes /= 2;
  // A small image waits for one step after another, and is better off with wasteful strips.
  while (c.lanes > 4 && c.strips() < p.device.multiprocessors &&
         c.rows * c.lanes > kBatch * kThreads)
    c.lanes /= 2;
  c.row_lanes = kThreads / c.lanes;
  return c;
}

int64_t backward_blocks(const NormProblem& p, const Columns& c) {
  return ceil_div(c.strips(), ceil_div(c.strips(), kBackwardBlocks * p.device.multiprocessors));
}

size_t scratch_size(const NormProblem& p, size_t limit) {
  return parameter_scratch_size(p, backward_blocks(p, tile(p)), limit);
}

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  const Columns c = tile(p);
  Arguments a{{p, data}, c, c.strips(), c.steps()};
  with_pack(p.dtype, pack_size(p, p.pixels), [&]<class T, int kSize>() {
    if (!p.backward) return launch(forward<T, kSize>, {a.strips, kThreads}, context, a);
    const Partials partials = parameter_partials(p, backward_blocks(p, c), scratch_size, context);
    a.partials = partials.data;
    launch(backward<T, kSize>, {partials.splits, kThreads}, context, a);
    merge_gradients(p, data, partials, nullptr, context);
  });
}

}  // namespace

const NormKernel kPlanes{scratch_size, run};

}  // namespace pyconv::cuda::norm
