// Layer and RMS norm of rows that are too long for one block, in three kernels: the sums of each
// part of a row, their merge, and the results.
//
// Threads  for the sums, blocks take turns along a row. For the results, a thread keeps to one pack
//          of channels and goes down the rows, with their parameters and gradients in registers.
#include "cuda/launch.cuh"
#include "cuda/norm/affine.cuh"
#include "cuda/norm/merge.h"

namespace pyconv::cuda::norm {
namespace {

constexpr int kBlocks = 2;  // on a multiprocessor
constexpr int kBatch = 4;   // the packs that a thread loads before it uses any

struct Arguments : Call {
  int64_t rows, channels;
  int parts;           // of a row, for the sums
  int strips, splits;  // of the channels and of the rows, for the results
  void *partials, *set_means, *parameter_rows;
};

// What backward reads at one place, with zeros if it does not exist.
template <class T, int kSize>
struct Operands {
  using Wides = Pack<Wide<T>, kSize>;
  Pack<T, kSize> x, dy, source;

  PYCONV_DEVICE void load(const Call& a, bool exists, int64_t offset) {
    x = load_if<T, kSize>(exists, a.x, offset), dy = load_if<T, kSize>(exists, a.dy, offset);
    source = load_if<T, kSize>(exists && slope_source(a), slope_source(a), offset);
  }
  PYCONV_DEVICE Wides normal(Wide<T> mean, Wide<T> rstd) const {
    return Wides::of([&](int j) { return (x[j] - mean) * rstd; });
  }
  PYCONV_DEVICE Wides gradient(const Call& a, Wides normal, Wides weight, Wides bias) const {
    return norm::gradient(a, dy, source, [&](int j) { return fma(normal[j], weight[j], bias[j]); });
  }
};

// The last rows are summed first, so that the results begin with what is left in L2.
template <class T, int kSize, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBlocks) sum_parts(const Arguments a) {
  using R = Wide<T>;
  using Sum = std::conditional_t<kBackward, GradientSums<R>, Moments<R>>;
  constexpr int kGap = kThreads * kSize;
  const int part = blockIdx.x % a.parts;
  const int64_t row = a.rows - 1 - blockIdx.x / a.parts, origin = row * a.channels;
  const R mean = kBackward && a.centres ? statistic<T>(a.mean, row) : 0;
  const R rstd = kBackward ? statistic<T>(a.rstd, row) : 0;
  Sum sum[1] = {};
#pragma unroll 1
  for (int64_t first = int64_t{part} * kBatch * kGap + threadIdx.x * kSize; first < a.channels;
       first += int64_t{a.parts} * kBatch * kGap) {
    Operands<T, kSize> at[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t channel = first + i * kGap;
      if constexpr (kBackward) {
        at[i].load(a, channel < a.channels, origin + channel);
      } else {
        at[i].x = load_if<T, kSize>(channel < a.channels, a.x, origin + channel);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t channel = first + i * kGap;
      if (channel >= a.channels) break;
      if constexpr (kBackward) {
        const auto weight = weight_of<T, kSize>(a, channel), normal = at[i].normal(mean, rstd);
        const auto g = at[i].gradient(a, normal, weight, bias_of<T, kSize>(a, channel));
        Sum of_pack{};
#pragma unroll
        for (int j = 0; j < kSize; ++j) of_pack.add(g[j] * weight[j], normal[j]);
        sum[0] = sum[0] + of_pack;
      } else {
        sum[0].template add<kSize>(kSize, a.centres,
                                   [&](int j) { return at[i].x[j] * R(a.scale); });
      }
    }
  }
  __shared__ Sum shared[kThreads];
  sum_rows(sum, 1, {1, kThreads, 0, int(threadIdx.x)}, shared);
  if (threadIdx.x == 0) static_cast<Sum*>(a.partials)[part * a.rows + row] = shared[0];
}

template <int kSize>
PYCONV_DEVICE int64_t own_channel(const Arguments& a) {
  return (int64_t{blockIdx.x % a.strips} * kThreads + threadIdx.x) * kSize;
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kBlocks) write_y(const Arguments a) {
  using R = Wide<T>;
  const int64_t channel = own_channel<kSize>(a);
  if (channel >= a.channels) return;
  const auto weight = weight_of<T, kSize>(a, channel), bias = bias_of<T, kSize>(a, channel);
#pragma unroll 1
  for (int64_t first = blockIdx.x / a.strips * kBatch; first < a.rows; first += a.splits * kBatch) {
    Pack<T, kSize> x[kBatch], residual[kBatch];
    R mean[kBatch], rstd[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int64_t row = min(first + i, a.rows - 1), offset = row * a.channels + channel;
      x[i] = load_if<T, kSize>(first + i < a.rows, a.x, offset);
      residual[i] = load_if<T, kSize>(first + i < a.rows && a.residual, a.residual, offset);
      mean[i] = statistic<T>(a.mean, row), rstd[i] = statistic<T>(a.rstd, row);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= a.rows) break;
      store_y(a, (first + i) * a.channels + channel, residual[i],
              [&](int j) { return fma((x[i][j] - mean[i]) * rstd[i], weight[j], bias[j]); });
    }
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kBlocks) write_gradients(const Arguments a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  constexpr int kRows = kBatch / 2;
  const int64_t channel = own_channel<kSize>(a), split = blockIdx.x / a.strips;
  if (channel >= a.channels) return;
  const auto weight = weight_of<T, kSize>(a, channel), bias = bias_of<T, kSize>(a, channel);
  Sums of_channels[kSize] = {};
#pragma unroll 1
  for (int64_t first = split * kRows; first < a.rows; first += a.splits * kRows) {
    Operands<T, kSize> at[kRows];
    R mean[kRows], rstd[kRows];
    Sums means[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = min(first + i, a.rows - 1);
      at[i].load(a, first + i < a.rows, row * a.channels + channel);
      mean[i] = a.centres ? statistic<T>(a.mean, row) : 0, rstd[i] = statistic<T>(a.rstd, row);
      means[i] = a.dx ? static_cast<const Sums*>(a.set_means)[row] : Sums{};
      if (!a.centres) means[i].plain = 0;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + i >= a.rows) break;
      const int64_t offset = (first + i) * a.channels + channel;
      const auto normal = at[i].normal(mean[i], rstd[i]),
                 g = at[i].gradient(a, normal, weight, bias);
      if (a.dx) {
        store<T, kSize>(a.dx, offset, [&](int j) {
          return rstd[i] * (g[j] * weight[j] - means[i].plain - normal[j] * means[i].with_x);
        });
      }
      if (a.dresidual) store<T, kSize>(a.dresidual, offset, [&](int j) { return g[j]; });
#pragma unroll
      for (int j = 0; j < kSize; ++j) of_channels[j].add(g[j], normal[j]);
    }
  }
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    if (a.parameter_rows) {
      static_cast<Sums*>(a.parameter_rows)[split * a.channels + channel + j] = of_channels[j];
    } else {
      store_parameter_gradients<T>(a, channel + j, of_channels[j]);
    }
  }
}

// The scratch has two numbers for each row, the sums of its parts, and a row of the parameters'
// gradients for each split if there are several. With less than it would like, there are fewer.
struct Tiling {
  int64_t parts, splits;
  size_t partials_at, parameter_rows_at, scratch_size;

  Tiling(const NormProblem& p, size_t limit) {
    const int64_t rows = p.sets(), blocks = kBlocks * p.device.multiprocessors;
    const int64_t strips = ceil_div(p.channels, kThreads * pack_size(p, p.channels));
    const size_t pair = 2 * wide_size(p.dtype), part_size = rows * pair * (p.backward ? 1 : 2);
    const auto room = [&](size_t used, size_t each) -> int64_t {
      return std::clamp<size_t>((limit - std::min(limit, used)) / each, 1, kIntLimit);
    };
    partials_at = round_up(rows * pair, 16);
    parts = std::min(
        {ceil_div(4 * blocks, rows), ceil_div(strips, kBatch), room(partials_at, part_size)});
    scratch_size = parameter_rows_at = partials_at + parts * part_size;
    splits = std::min(ceil_div(rows, kBatch), ceil_div((p.backward ? 2 : 8) * blocks, strips));
    if (p.backward && strips <= blocks) splits = std::min(splits, blocks / strips);
    if (p.wants_parameter_gradients) {
      splits = std::min(splits, room(scratch_size, p.channels * pair));
      if (splits > 1) scratch_size += splits * p.channels * pair;
    }
    // Asking for more than there can be has the planner cut the problem.
    if (rows >= kIntLimit / 4) scratch_size = SIZE_MAX / 4;
  }
};

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  const Tiling tiling(p, scratch_size);
  const int size = is_aligned(data.weight) && is_aligned(data.bias) ? pack_size(p, p.channels) : 1;
  Arguments a{{p, data},
              p.sets(),
              p.channels,
              int(tiling.parts),
              int(ceil_div(p.channels, kThreads * size)),
              int(tiling.splits),
              context.scratch + tiling.partials_at,
              context.scratch};
  const Partials partials{a.partials, a.parts, int(a.rows), 1, 1, 1, 1};
  const Grid of_sums{a.rows * a.parts, kThreads},
      of_results{int64_t{a.strips} * a.splits, kThreads};
  with_pack(p.dtype, size, [&]<class T, int kSize>() {
    if (!p.backward) {
      if (!a.mean) a.mean = context.scratch;
      if (!a.rstd) a.rstd = context.scratch + a.rows * sizeof(Wide<T>);
      launch(sum_parts<T, kSize, false>, of_sums, context, a);
      merge_moments(p, a, partials, context);
      return launch(write_y<T, kSize>, of_results, context, a);
    }
    if (a.dx) {
      NormProblem weighted = p;
      weighted.wants_parameter_gradients = false;
      launch(sum_parts<T, kSize, true>, of_sums, context, a);
      merge_gradients(weighted, {}, partials, a.set_means, context);
    }
    if (p.wants_parameter_gradients && a.splits > 1)
      a.parameter_rows = context.scratch + tiling.parameter_rows_at;
    launch(write_gradients<T, kSize>, of_results, context, a);
    if (a.parameter_rows)
      merge_gradients(p, data, {a.parameter_rows, a.splits, 1, 1, p.channels, 1, 1}, nullptr,
                      context);
  });
}

}  // namespace

const NormKernel kLongRows{
    [](const NormProblem& p, size_t limit) { return Tiling(p, limit).scratch_size; }, run};

}  // namespace pyconv::cuda::norm
