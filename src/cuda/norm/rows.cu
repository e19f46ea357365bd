// Layer and RMS norm of contiguous rows, in one pass.
//
// Threads  a team of 1 to 512 threads holds a row in registers. In backward a block takes many
//          rows, and each thread keeps the parameter gradients of its own channels as it goes.
// Limits   a longer row is read twice, a chunk at a time, and still by one block.
#include "cuda/launch.cuh"
#include "cuda/norm/element.cuh"
#include "cuda/norm/merge.h"
#include "cuda/norm/sums.cuh"

namespace pyconv::cuda::norm {
namespace {

constexpr int kLargestTeam = 512;

// The packs that a thread holds.
constexpr int packs_held(int pack_size, bool backward) {
  return pack_size == 1 ? 8 : backward && pack_size == 8 ? 2 : 4;
}

struct Arguments : Call {
  int64_t rows, channels;
  int team;  // a power of two
  void* partials;
};

PYCONV_DEVICE Place place_in(int team) {
  const int shift = __ffs(team) - 1;
  return {team, int(blockDim.x >> shift), int(threadIdx.x & team - 1), int(threadIdx.x >> shift)};
}

// The total over a team, in all its threads.
template <class Sum>
PYCONV_DEVICE Sum sum_team(Sum sum, int team) {
  sum = sum_lanes(sum, min(team, 32));
  if (team > 32) {
    __shared__ Sum of_warp[kLargestTeam / 32];
    const int warps = team / 32, warp = threadIdx.x / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[warp] = sum;
    __syncthreads();
    sum = sum_lanes(of_warp[(warp & -warps) + (threadIdx.x & warps - 1)], warps);
  }
  return moved(sum, [&](auto value) { return __shfl_sync(~0u, value, 0, min(team, 32)); });
}

template <class T, int kSize>
__global__ void __launch_bounds__(kLargestTeam, 2) forward(const Arguments a) {
  using R = Wide<T>;
  constexpr int kPacks = packs_held(kSize, false);
  const Place at = place_in(a.team);
  const int64_t row = int64_t{blockIdx.x} * at.row_lanes + at.row_lane;
  const int64_t origin = row * a.channels, end = row < a.rows ? a.channels : 0;
  const int gap = a.team * kSize, chunk = gap * kPacks;

  Pack<T, kSize> x[kPacks];
  const auto load = [&](int64_t first) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      x[i] = load_if<T, kSize>(first + i * gap < end, a.x, origin + first + i * gap);
  };
  Moments<R> moments{};
#pragma unroll 1
  for (int64_t first = at.lane * kSize; first < end; first += chunk) {
    load(first);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (first + i * gap < end)
        moments.template add<kSize>(kSize, a.centres, [&](int j) { return x[i][j] * R(a.scale); });
    }
  }
  const Statistics<R> total(a, sum_team(moments, a.team));
  const R mean = total.mean, rstd = total.rstd;
  if (at.lane == 0 && end > 0) store_statistics<T>(a, row, mean, rstd);

#pragma unroll 1
  for (int64_t first = at.lane * kSize; first < end; first += chunk) {
    if (a.channels > chunk) load(first);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const int64_t channel = first + i * gap;
      if (channel >= end) break;
      const auto residual = load_if<T, kSize>(a.residual, a.residual, origin + channel);
      const auto weight = weight_of<T, kSize>(a, channel), bias = bias_of<T, kSize>(a, channel);
      store_y(a, origin + channel, residual,
              [&](int j) { return fma((x[i][j] - mean) * rstd, weight[j], bias[j]); });
    }
  }
}

// kPlain says that there is no activation and that a row is one chunk. Without their branches, and
// with its weights in registers, a thread takes half the instructions.
template <class T, int kSize, bool kPlain>
__global__ void __launch_bounds__(kLargestTeam, 1) backward(const Arguments a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  using Channel = std::conditional_t<kPlain, int, int64_t>;
  constexpr int kPacks = packs_held(kSize, true);
  const Place at = place_in(a.team);
  const int gap = a.team * kSize, chunk = gap * kPacks;
  const Channel channels = a.channels, own = at.lane * kSize;
  const bool is_long = !kPlain && channels > chunk;
  const int64_t first_row = int64_t{blockIdx.x} * at.row_lanes;
  const int64_t row_step = int64_t{gridDim.x} * at.row_lanes;

  __shared__ Sums shared[kLargestTeam * kSize];
  Sums of_channels[kPacks][kSize] = {};
  const auto flush = [&](Channel base, bool is_first) {
    Sums* const partials = static_cast<Sums*>(a.partials) + blockIdx.x * a.channels;
#pragma unroll
    for (int i = 0; i < kPacks; ++i, base += gap) {
      __syncthreads();
      sum_rows(of_channels[i], kSize, at, shared);
#pragma unroll 1
      for (int k = threadIdx.x; k < gap && base + k < channels; k += blockDim.x)
        add_to(partials + base + k, shared[k % kSize * a.team + k / kSize], is_first);
#pragma unroll
      for (int j = 0; j < kSize; ++j) of_channels[i][j] = {};
    }
  };

  // A pack past the end of the row has a gradient of zero, and any weights.
  Pack<R, kSize> weights[kPacks];
  const auto known = [&](Channel channel) { return channel < channels ? channel : 0; };
  const auto load_weights = [&](Channel base) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      weights[i] = weight_of<T, kSize>(a, known(base + own + i * gap));
  };
  load_weights(0);

  // A row's statistics are loaded a turn ahead, as its elements are prefetched.
  R next_mean, next_rstd;
  const auto load_statistics = [&](int64_t row) {
    next_mean = row < a.rows && a.centres ? static_cast<const R*>(a.mean)[row] : 0;
    next_rstd = row < a.rows ? static_cast<const R*>(a.rstd)[row] : 0;
  };
  load_statistics(first_row + at.row_lane);

#pragma unroll 1
  for (int64_t block_row = first_row; block_row < a.rows; block_row += row_step) {
    const int64_t row = block_row + at.row_lane, origin = row * a.channels + own;
    const Channel end = row < a.rows ? channels - own : 0;
    const R mean = next_mean, rstd = next_rstd;
    load_statistics(row + row_step);

    Pack<T, kSize> x[kPacks];
    Pack<R, kSize> g[kPacks];
    const auto normal = [&](int i, int j) { return (x[i][j] - mean) * rstd; };
    const auto load = [&](Channel base) {
      Pack<T, kSize> dy[kPacks], source[kPacks];
      const void* const sources = kPlain ? nullptr : slope_source(a);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const bool exists = base + i * gap < end;
        const int64_t offset = origin + (base + i * gap);
        x[i] = load_if<T, kSize>(exists, a.x, offset);
        dy[i] = load_if<T, kSize>(exists, a.dy, offset);
        source[i] = load_if<T, kSize>(exists && sources, sources, offset);
        if (exists && !is_long && row + row_step < a.rows) {
          ptx::prefetch_to_l2(static_cast<const T*>(a.x) + offset + row_step * a.channels);
          ptx::prefetch_to_l2(static_cast<const T*>(a.dy) + offset + row_step * a.channels);
        }
      }
      if (is_long) load_weights(base);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (kPlain || !a.activation) {
          g[i] = Pack<R, kSize>::of([&](int j) { return dy[i][j]; });
        } else {
          const auto bias = bias_of<T, kSize>(a, known(base + own + i * gap));
          g[i] = gradient(a, dy[i], source[i],
                          [&](int j) { return fma(normal(i, j), weights[i][j], bias[j]); });
        }
      }
    };
    const auto for_each_chunk = [&](auto body) {
      Channel base = 0;
#pragma unroll 1
      do body(base);
      while (is_long && (base += chunk) < channels);
    };

    Sums means{};
    for_each_chunk([&](Channel base) {
      load(base);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        Sums of_pack{};
#pragma unroll
        for (int j = 0; j < kSize; ++j) of_pack.add(g[i][j] * weights[i][j], normal(i, j));
        if (base + i * gap < end) means = means + of_pack;
      }
    });
    means = sum_team(means, a.team) * a.inverse_size;
    if (!a.centres) means.plain = 0;

    for_each_chunk([&](Channel base) {
      if (is_long) load(base);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if (base + i * gap >= end) break;
        const int64_t offset = origin + (base + i * gap);
        if (a.dx) {
          store<T, kSize>(a.dx, offset, [&](int j) {
            return rstd * (g[i][j] * weights[i][j] - means.plain - normal(i, j) * means.with_x);
          });
        }
        if (a.dresidual) store<T, kSize>(a.dresidual, offset, [&](int j) { return g[i][j]; });
#pragma unroll
        for (int j = 0; j < kSize; ++j) of_channels[i][j].add(g[i][j], normal(i, j));
      }
      if (is_long && a.partials) flush(base, block_row == first_row);
    });
  }
  if (!is_long && a.partials) flush(0, true);
}

struct Tiling {
  int pack_size, team, threads;
  int64_t blocks;

  Tiling(const NormProblem& p, int pack_size) : pack_size(pack_size) {
    const int64_t needed = ceil_div(p.channels, pack_size * packs_held(pack_size, p.backward));
    // A team reads whole 32-byte sectors, even if it then holds fewer packs.
    const int64_t least = std::min<int64_t>(p.channels / pack_size, 4);
    team = std::min<int64_t>(kLargestTeam, std::bit_ceil<uint64_t>(std::max(needed, least)));
    threads = std::max(team, p.backward ? kThreads : kThreads / 2);
    blocks = ceil_div(p.sets(), threads / team);
    if (p.backward)
      blocks = std::min<int64_t>(blocks, p.device.multiprocessors * kLargestTeam / threads);
  }
};

size_t scratch_size(const NormProblem& p, size_t limit) {
  return parameter_scratch_size(p, Tiling(p, pack_size(p, p.channels)).blocks, limit);
}

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  const bool in_packs = is_aligned(data.weight) && is_aligned(data.bias);
  const Tiling tiling(p, in_packs ? pack_size(p, p.channels) : 1);
  Arguments a{{p, data}, p.sets(), p.channels, tiling.team};
  with_pack(p.dtype, tiling.pack_size, [&]<class T, int kSize>() {
    if (!p.backward) return launch(forward<T, kSize>, {tiling.blocks, tiling.threads}, context, a);
    const Partials partials = parameter_partials(p, tiling.blocks, scratch_size, context);
    a.partials = partials.data;
    constexpr bool kHasPlain = kSize > 1 && sizeof(T) < 8;
    const bool is_plain =
        !p.activation && p.channels <= tiling.team * kSize * packs_held(kSize, true);
    launch(is_plain ? backward<T, kSize, kHasPlain> : backward<T, kSize, false>,
           {partials.splits, tiling.threads}, context, a);
    merge_gradients(p, data, partials, nullptr, context);
  });
}

}  // namespace

const NormKernel kRows{scratch_size, run};

}  // namespace pyconv::cuda::norm
