// Layer and RMS norm of contiguous rows, in one pass.
//
// Threads  a team of 1 to 512 threads holds a row in registers. In backward a block takes many
//          rows, and each thread keeps the parameter gradients of its own channels as it goes.
// Limits   long_rows.cu takes those that a team cannot hold.
#include "cuda/cooperative.cuh"
#include "cuda/norm/merge.h"
#include "cuda/norm/team.cuh"

namespace pyconv::cuda::norm {
namespace {

constexpr int kLargestTeam = 512;

// The most packs that a thread holds.
constexpr int packs_held(int pack_size, bool backward) {
  return pack_size == 1 ? 8 : backward && pack_size == 8 ? 2 : 4;
}

struct Arguments : Call {
  int64_t rows;
  int channels;
  int team;        // a power of two
  int rows_ahead;  // from a team's row in forward to the one that it prefetches
  void* partials;
  bool merges;  // the partial sums, and does not leave that to another kernel
};

PYCONV_DEVICE Place place_in(int team) {
  const int shift = __ffs(team) - 1;
  return {team, int(blockDim.x >> shift), int(threadIdx.x & team - 1), int(threadIdx.x >> shift)};
}

// The total over a team, in all its threads. Consecutive calls must have different turns, 0 or 1.
template <class Sum>
PYCONV_DEVICE Sum sum_team(Sum sum, int team, int turn) {
  const auto across = [&](int lanes) {
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) {
      if (gap < lanes)
        sum = sum + moved(sum, [&](auto value) { return __shfl_xor_sync(~0u, value, gap); });
    }
  };
  across(team);
  if (team > 32) {
    __shared__ Sum of_warp[2][kLargestTeam / 32];
    const int warps = team / 32, warp = threadIdx.x / 32;
    if (threadIdx.x % 32 == 0) of_warp[turn][warp] = sum;
    __syncthreads();
    sum = of_warp[turn][(warp & -warps) + (threadIdx.x & warps - 1)];
    across(warps);
  }
  return sum;
}

// The variance is of the distances from a first mean, whose own error their sum then corrects.
template <class T, int kSize>
__global__ void __maxnreg__(80) forward(const Arguments a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  constexpr int kPacks = packs_held(kSize, false);
  const Place at = place_in(a.team);
  const int64_t row = int64_t{blockIdx.x} * at.row_lanes + at.row_lane;
  const int own = at.lane * kSize, gap = a.team * kSize, end = row < a.rows ? a.channels - own : 0;
  const int64_t origin = row * a.channels + own;

  Pack<T, kSize> x[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) x[i] = load_if<T, kSize>(i * gap < end, a.x, origin + i * gap);
  prefetch_parameters<T>(a, a.channels);
  if (row + a.rows_ahead < a.rows) {
    const T* const later = static_cast<const T*>(a.x) + origin + int64_t{a.rows_ahead} * a.channels;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i * gap < end) ptx::prefetch_to_l2(later + i * gap);
    }
  }

  const R scale = a.scale, inverse_size = a.inverse_size;
  R centre = 0;
  if (a.centres) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      R sum = 0;
#pragma unroll
      for (int j = 0; j < kSize; ++j) sum = fma(x[i][j], inverse_size, sum);
      centre += sum;
    }
    centre = sum_team(centre, a.team, 0) * scale;
  }
  Sums sums{};
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    Sums of_pack{};
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const R distance = fma(x[i][j], scale, -centre);
      of_pack.add(distance, distance);
    }
    if (i * gap < end) sums = sums + of_pack;
  }
  sums = sum_team(sums, a.team, 1);
  // A constant row must have no variance at all, so the quotient is refined until it is exact.
  R step = a.centres ? sums.plain * inverse_size : 0;
  if (a.centres) step = fma(fma(-step, R(a.channels), sums.plain), inverse_size, step);
  const R squares = a.centres ? sums.with_x - sums.plain * step : sums.with_x;
  const Statistics<R> total(a, {.mean = centre + step, .squares = squares < 0 ? 0 : squares});
  const R mean = total.mean, rstd = total.rstd;
  if (at.lane == 0 && end > 0) store_statistics<T>(a, row, mean, rstd);

#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (i * gap >= end) break;
    Pack<T, kSize> residual{};
    if (a.residual) residual = load_if<T, kSize>(true, a.residual, origin + i * gap);
    const auto weight = weight_of<T, kSize>(a, own + i * gap),
               bias = bias_of<T, kSize>(a, own + i * gap);
    store_y(a, origin + i * gap, residual,
            [&](int j) { return fma((x[i][j] - mean) * rstd, weight[j], bias[j]); });
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kLargestTeam, 1) backward(const Arguments a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  constexpr int kPacks = packs_held(kSize, true), kCount = kPacks * kSize;
  const Place at = place_in(a.team);
  const int gap = a.team * kSize, own = at.lane * kSize;
  const int64_t row_step = int64_t{gridDim.x} * at.row_lanes;

  // Past the end of a row, it gives zeros.
  const auto load = [&](const void* data, int64_t row) {
    const T* const origin = static_cast<const T*>(data) + row * a.channels + own;
    const int end = row < a.rows ? a.channels - own : 0;
    return joined<T, kSize, kPacks>(
        [&](int i) { return load_if<T, kSize>(i * gap < end, origin, i * gap); });
  };
  int64_t row = int64_t{blockIdx.x} * at.row_lanes + at.row_lane;
  const auto prefetch = [&](int64_t row) {
    if (row >= a.rows) return;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (own + i * gap >= a.channels) continue;
      ptx::prefetch_to_l2(static_cast<const T*>(a.x) + row * a.channels + own + i * gap);
      ptx::prefetch_to_l2(static_cast<const T*>(a.dy) + row * a.channels + own + i * gap);
    }
  };
  prefetch(row);

  // A row's statistics are loaded a turn ahead, as its elements are prefetched.
  R next_mean, next_rstd;
  const auto load_statistics = [&](int64_t row) {
    next_mean = row < a.rows && a.centres ? static_cast<const R*>(a.mean)[row] : 0;
    next_rstd = row < a.rows ? static_cast<const R*>(a.rstd)[row] : 0;
  };
  load_statistics(row);

  const auto known = [&](int i) { return own + i * gap < a.channels ? own + i * gap : 0; };
  const auto weight =
      joined<R, kSize, kPacks>([&](int i) { return weight_of<T, kSize>(a, known(i)); });
  Sums of_channels[kPacks][kSize] = {};

#pragma unroll 1
  for (int turn = 0; row - at.row_lane < a.rows; row += row_step, turn ^= 1) {
    const int64_t origin = row * a.channels + own;
    const int end = row < a.rows ? a.channels - own : 0;
    const R mean = next_mean, rstd = next_rstd;
    const auto x = load(a.x, row), dy = load(a.dy, row);
    Pack<T, kCount> source{};
    if (slope_source(a)) source = load(slope_source(a), row);
    load_statistics(row + row_step);
    prefetch(row + row_step);
    Pack<R, kCount> bias{};
    if (a.activation && a.bias)
      bias = joined<R, kSize, kPacks>([&](int i) { return bias_of<T, kSize>(a, known(i)); });
    const auto normal = Pack<R, kCount>::of([&](int e) { return (x[e] - mean) * rstd; });
    const auto g =
        gradient(a, dy, source, [&](int e) { return fma(normal[e], weight[e], bias[e]); });

    Sums means{};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Sums of_pack{};
#pragma unroll
      for (int e = i * kSize; e < (i + 1) * kSize; ++e) of_pack.add(g[e] * weight[e], normal[e]);
      if (i * gap < end) means = means + of_pack;
    }
    means = sum_team(means, a.team, turn) * a.inverse_size;
    if (!a.centres) means.plain = 0;

#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (i * gap >= end) break;
      if (a.dx) {
        store<T, kSize>(a.dx, origin + i * gap, [&](int j) {
          const int e = i * kSize + j;
          return rstd * (g[e] * weight[e] - means.plain - normal[e] * means.with_x);
        });
      }
      if (a.dresidual)
        store<T, kSize>(a.dresidual, origin + i * gap, [&](int j) { return g[i * kSize + j]; });
#pragma unroll
      for (int j = 0; j < kSize; ++j)
        of_channels[i][j].add(g[i * kSize + j], normal[i * kSize + j]);
    }
  }
  if (!a.partials) return;

  __shared__ Sums shared[kLargestTeam * kSize];
  Sums* const partials = static_cast<Sums*>(a.partials) + int64_t{blockIdx.x} * a.channels;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (i * gap >= a.channels) break;
    __syncthreads();
    sum_rows(of_channels[i], kSize, at, shared);
#pragma unroll 1
    for (int k = threadIdx.x; k < gap && i * gap + k < a.channels; k += blockDim.x)
      partials[i * gap + k] = shared[k % kSize * a.team + k / kSize];
  }
  if (!a.merges) return;
  cooperative_groups::this_grid().sync();
  merge_parameter_rows<T>(a, {a.partials, int(gridDim.x), a.channels}, shared);
}

struct Tiling {
  bool fits;
  int team, threads;
  int64_t blocks;

  Tiling(const NormProblem& p, int pack_size) {
    const int64_t needed = ceil_div(p.channels, pack_size * packs_held(pack_size, p.backward));
    fits = needed <= kLargestTeam;
    // A team reads whole 32-byte sectors, even if it then holds fewer packs.
    const int64_t least = std::min<int64_t>(p.channels / pack_size, 4);
    team = std::min<int64_t>(kLargestTeam, std::bit_ceil<uint64_t>(std::max(needed, least)));
    threads = std::max(team, p.backward ? kThreads : kThreads / 2);
    blocks = ceil_div(p.sets(), threads / team);
    if (p.backward)
      blocks = std::min<int64_t>(blocks, p.device.multiprocessors * kLargestTeam / threads);
  }
};

// Only a run knows whether the parameters are aligned, and so whether a team can hold a row.
size_t scratch_size(const NormProblem& p, size_t limit) {
  const Tiling tiling(p, pack_size(p, p.channels));
  const size_t own = tiling.fits ? parameter_scratch_size(p, tiling.blocks, limit) : 0;
  if (Tiling(p, 1).fits) return own;
  return std::max(own, kLongRows.scratch_size(p, tiling.fits ? 0 : limit));
}

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  const int size = is_aligned(data.weight) && is_aligned(data.bias) ? pack_size(p, p.channels) : 1;
  const Tiling tiling(p, size);
  if (!tiling.fits) return kLongRows.run(p, data, scratch_size, context);
  Arguments a{{p, data}, p.sets(), int(p.channels), tiling.team};
  a.rows_ahead = p.device.multiprocessors * kLargestTeam / tiling.team;
  with_pack(p.dtype, size, [&]<class T, int kSize>() {
    if (!p.backward) return launch(forward<T, kSize>, {tiling.blocks, tiling.threads}, context, a);
    const Partials partials = parameter_partials(
        p, tiling.blocks, p.wants_parameter_gradients ? scratch_size : 0, context);
    const Grid grid{partials.splits, tiling.threads};
    a.partials = partials.data, a.merges = true;
    if (a.partials && launch_cooperatively(backward<T, kSize>, grid, context, a)) return;
    a.merges = false;
    launch(backward<T, kSize>, grid, context, a);
    merge_gradients(p, data, partials, nullptr, context);
  });
}

}  // namespace

const NormKernel kRows{scratch_size, run};

}  // namespace pyconv::cuda::norm
