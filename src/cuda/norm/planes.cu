// Layer and RMS norm across the planes of a channels-first image, in one trip to memory.
//
// Layout   strips of a matrix for each sample, with a channel to a row (strips.h). Each column is a
//          set.
// Threads  a block takes a strip, or a team does if there are few or they are long. In backward,
//          each 8 lanes add the parameters' gradients to a row of sums that only they write.
// Limits   the planner cuts an x of kIntLimit elements or more.
#include "cuda/norm/strip_walk.cuh"

namespace pyconv::cuda::norm {
namespace {

// The parameters of a step's rows. They are all loaded before any is used.
template <class T, int kRows>
struct RowParameters {
  Wide<T> weight[kRows], bias[kRows];

  template <class Walk>
  PYCONV_DEVICE RowParameters(const StripCall& a, const Walk& walk, int step, bool needs_bias) {
    const auto load = [&](Wide<T>(&values)[kRows], const void* data, Wide<T> if_absent) {
      const auto from = [&]<class Stored>(const Stored* stored) {
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          values[i] = widen(*ptx::offset(stored, min(walk.row(step, i), a.strips.rows - 1)));
      };
#pragma unroll
      for (int i = 0; i < kRows; ++i) values[i] = if_absent;
      if (!data) return;
      sizeof(T) > 2 || a.wide_parameters ? from(static_cast<const Wide<T>*>(data))
                                         : from(static_cast<const T*>(data));
    };
    load(weight, a.weight, 1), load(bias, needs_bias ? a.bias : nullptr, 0);
  }
};

// The column of a strip that this thread loads the statistics of, among all of x's.
template <class Walk>
PYCONV_DEVICE int own_column(const Walk& walk) {
  return walk.first_column() + min(int(threadIdx.x), walk.columns() - 1);
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2) forward(const __grid_constant__ StripCall a) {
  using R = Wide<T>;
  using Walk = StripWalk<T, kSize, false>;
  Walk walk(a);
  auto* const sets = walk.tables().sets;
  prefetch_parameters<T>(a, a.strips.rows);
  do {
    const auto guess = walk.guess(own_column(walk));
    walk.fill_pipeline();
    sets[threadIdx.x].plain = *guess;
    walk.begin_strip();
    const Statistics<R> total = walk.find_statistics();
    if (walk.rank == 0 && walk.leads_set())
      store_statistics<T>(a, walk.first_column() + walk.own_set(), total.mean, total.rstd);
    R mean[kSize], rstd[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j)
      mean[j] = sets[walk.column(j)].plain, rstd[j] = sets[walk.column(j)].with_x;

    walk.sweep_up([&](const auto& step) {
      const RowParameters<T, Walk::kRows> rows(a, walk, step.index, true);
      Pack<T, Walk::kRows * kSize> residual{};
      if (a.residual) residual = walk.load(a.residual, step.index);
      const auto y = results(a, residual, [&](int e) {
        const int i = e / kSize, j = e % kSize;
        return fma((step.packs[0][e] - mean[j]) * rstd[j], rows.weight[i], rows.bias[i]);
      });
      walk.store(a.y, step.index, [&](int e) { return y[e]; });
    });
  } while (walk.next());
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2) backward(const __grid_constant__ StripCall a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  using Walk = StripWalk<T, kSize, true>;
  constexpr int kRows = Walk::kRows;
  const Strips& s = a.strips;
  Walk walk(a);
  Unit<R>* const units = walk.tables().units;
  Sums* const sets = walk.tables().sets;
  prefetch_parameters<T>(a, s.rows);
  Sums* const own_row = static_cast<Sums*>(a.parameters.data) +
                        int64_t{walk.team_index * (s.lanes / 8) + walk.lane / 8} * s.rows;
  do {
    const int set = own_column(walk);
    const Unit<R> unit{.mean = a.centres ? statistic<T>(a.mean, set) : 0,
                       .rstd = statistic<T>(a.rstd, set)};
    walk.fill_pipeline();
    if (const int next = set + s.teams * s.sets; !walk.is_last() && next < s.packs * kSize) {
      if (a.centres) ptx::prefetch_to_l2(static_cast<const R*>(a.mean) + next);
      ptx::prefetch_to_l2(static_cast<const R*>(a.rstd) + next);
    }
    units[threadIdx.x] = unit;
    walk.begin_strip();
    R mean[kSize], rstd[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j)
      mean[j] = units[walk.column(j)].mean, rstd[j] = units[walk.column(j)].rstd;
    // Calls use(weights, normalised x, gradient) for a step.
    const auto with_gradient = [&](const auto& step, auto use) {
      const RowParameters<T, kRows> rows(a, walk, step.index, bool(a.activation));
      const auto normal = Pack<R, kRows * kSize>::of(
          [&](int e) { return (step.packs[0][e] - mean[e % kSize]) * rstd[e % kSize]; });
      use(rows.weight, normal, gradient(a, step.packs[1], step.packs[2], [&](int e) {
            return fma(normal[e], rows.weight[e / kSize], rows.bias[e / kSize]);
          }));
    };

    Sums sums[kSize] = {};
    walk.sweep_down([&](const auto& step) {
      Sums of_rows[kRows] = {};
      with_gradient(step, [&](const R* weight, auto normal, auto g) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
#pragma unroll
          for (int j = 0; j < kSize && walk.exists(step.index, i); ++j) {
            const int e = i * kSize + j;
            sums[j].add(g[e] * weight[i], normal[e]), of_rows[i].add(g[e], normal[e]);
          }
        }
      });
      if (!a.parameters.data) return;
      int i = 0;
      bool keeps_any = true;
      fold<kRows>(of_rows, 1, i, keeps_any);
      fold<kRows / 2>(of_rows, 2, i, keeps_any);
      fold<ceil_div(kRows, 4)>(of_rows, 4, i, keeps_any);
      if (const int row = walk.row(step.index, i); keeps_any && row < walk.end_row())
        add_to(own_row + row, of_rows[0], walk.strip == walk.team_index);
    });
    walk.tabulate(sums);
    Sums total =
        walk.sum_team(walk.sum_runs(s.repeats, s.set_shift, [](Sums sum, int) { return sum; }));
    if (!a.centres) total.plain = 0;
    if (walk.leads_set()) sets[walk.own_set()] = total * a.inverse_size;
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kSize; ++j) sums[j] = sets[walk.column(j)];
    walk.wrote_parameter_rows();

    walk.sweep_up([&](const auto& step) {
      with_gradient(step, [&](const R* weight, auto normal, auto g) {
        if (a.dx) {
          walk.store(a.dx, step.index, [&](int e) {
            const int j = e % kSize;
            return rstd[j] *
                   (g[e] * weight[e / kSize] - sums[j].plain - normal[e] * sums[j].with_x);
          });
        }
        if (a.dresidual) walk.store(a.dresidual, step.index, [&](int e) { return g[e]; });
      });
    });
  } while (walk.next());
  walk.merge_parameters();
}

// Asking for more than there can be has the planner cut the problem.
size_t scratch_size(const NormProblem& p, size_t limit) {
  const StripTiling tiling(p, limit);
  return tiling.fits() ? tiling.scratch_size() : SIZE_MAX / 4;
}

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  for (const bool may_wait : {true, false}) {
    const StripTiling tiling(p, scratch_size, may_wait);
    bool has_run;
    with_pack(p.dtype, tiling.pack_size(), [&]<class T, int kSize>() {
      has_run = launch_strips(p.backward ? backward<T, kSize> : forward<T, kSize>, p, tiling,
                              strip_call(p, data, tiling, context), context);
    });
    if (has_run) return;
  }
}

}  // namespace

const NormKernel kPlanes{scratch_size, run};

}  // namespace pyconv::cuda::norm
