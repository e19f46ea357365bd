// Batch and group norm in one kernel. What shared memory and L2 can hold of x is read only once.
//
// Layout   strips of whole sets (strips.h). A thread keeps to one pack of columns, so their
//          coefficients stay in its registers.
// Threads  a team of blocks takes a strip, and they exchange their sums between the two sweeps.
// Limits   a strip has at most 256 channels, and x fewer than kIntLimit elements. per_channel.cu
//          takes the rest, frozen statistics, and float64, which is not worth its size here.
#include "cuda/norm/strip_walk.cuh"

namespace pyconv::cuda::norm {
namespace {

// What thread i loads for a strip's unit i.
template <class T>
struct UnitLoads {
  int set, channel;  // among all of x's
  Pending<T> weight, bias;

  template <class Walk>
  PYCONV_DEVICE UnitLoads(const StripCall& a, const Walk& walk)
      : UnitLoads(a, a.strips.repeats.quotient(walk.first_column()) +
                         min(int(threadIdx.x), a.strips.repeats.quotient(walk.columns()) - 1)) {}
  PYCONV_DEVICE UnitLoads(const StripCall& a, int unit)
      : set(a.strips.set_units.quotient(unit)),
        channel(a.strips.channels.take(unit)),
        weight(a.weight, a.wide_parameters, channel, 1),
        bias(a.bias, a.wide_parameters, channel) {}
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2) forward(const __grid_constant__ StripCall a) {
  using R = Wide<T>;
  using Walk = StripWalk<T, kSize, false>;
  const Strips& s = a.strips;
  Walk walk(a);
  Unit<R>* const units = walk.tables().units;
  auto* const sets = walk.tables().sets;
  do {
    const UnitLoads<T> unit(a, walk);
    const auto guess = walk.guess(unit.set);
    walk.fill_pipeline();
    const int first_set = walk.strip * s.sets;
    if (walk.rank == 0 && a.running_mean) {
      const int at = unit.set * (a.wide_running ? sizeof(R) : sizeof(T));
      ptx::prefetch_to_l2(static_cast<std::byte*>(a.running_mean) + at);
      ptx::prefetch_to_l2(static_cast<std::byte*>(a.running_var) + at);
    }
    units[threadIdx.x] = {*unit.weight, *unit.bias};
    if (threadIdx.x == (unit.set - first_set) * s.set_units)
      sets[unit.set - first_set].plain = *guess;
    walk.begin_strip();
    const Statistics<R> total = walk.find_statistics();

    // The residual is loaded a step ahead of its use.
    Pack<T, Walk::kRows * kSize> residual{};
    if (a.residual) residual = walk.load(a.residual, s.steps - 1);
    Affine<R> affine[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const Unit<R>& own = units[s.repeats.quotient(walk.column(j))];
      const auto [mean, rstd] = sets[s.set_columns.quotient(walk.column(j))];
      affine[j] = {mean, rstd * own.weight, own.bias};
    }
    if (walk.rank == 0 && walk.leads_set())
      record<T>(a, first_set + walk.own_set(), total, a.momentum);

    walk.sweep_up([&](const auto& step) {
      const auto y =
          results(a, residual, [&](int e) { return affine[e % kSize](step.packs[0][e]); });
      if (a.residual && step.index > 0) residual = walk.load(a.residual, step.index - 1);
      walk.store(a.y, step.index, [&](int e) { return y[e]; });
    });
  } while (walk.next());
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2) backward(const __grid_constant__ StripCall a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  using Walk = StripWalk<T, kSize, true>;
  const Strips& s = a.strips;
  const bool writes_first = kSize > 1 && a.again[2] != a.summed[2];
  Walk walk(a);
  Unit<R>* const units = walk.tables().units;
  Sums* const sets = walk.tables().sets;
  do {
    const UnitLoads<T> unit(a, walk);
    const R mean = statistic<T>(a.mean, unit.set), rstd = statistic<T>(a.rstd, unit.set);
    walk.fill_pipeline();
    units[threadIdx.x] = {*unit.weight, *unit.bias, mean, rstd};
    walk.begin_strip();
    InputGradient<R> mine[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const Unit<R> own = units[s.repeats.quotient(walk.column(j))];
      mine[j] = {{own.mean, own.rstd * own.weight, own.bias}};
    }
    const auto gradient_of = [&](const auto& step) {
      return gradient(a, step.packs[1], step.packs[2],
                      [&](int e) { return mine[e % kSize](step.packs[0][e]); });
    };

    Sums sums[kSize] = {};
    walk.sweep_down([&](const auto& step) {
      const auto g = gradient_of(step);
#pragma unroll
      for (int i = 0; i < Walk::kRows; ++i) {
#pragma unroll
        for (int j = 0; j < kSize && walk.exists(step.index, i); ++j)
          sums[j].add(g[i * kSize + j], step.packs[0][i * kSize + j] - mine[j].mean);
      }
      if constexpr (kSize > 1) {
        if (!writes_first) return;
        walk.store(a.dresidual, step.index, [&](int e) { return g[e]; });
#pragma unroll
        for (int i = 0; i < Walk::kRows && step.index + s.stages >= s.steps; ++i)
          walk.replace(1, i, Pack<T, kSize>::rounded([&](int j) { return g[i * kSize + j]; }));
      }
    });
    walk.tabulate(sums);

    // A set of one unit is weighted after the team's sum, which is then its parameters' gradients.
    const bool is_lone = s.set_units == 1;
    Sums total = walk.sum_runs(s.set_columns, s.set_shift, [&](Sums sum, int k) {
      return is_lone ? sum : sum * units[s.repeats.quotient(k)].weight;
    });
    const int first_unit = s.repeats.quotient(walk.first_column());
    if (!a.is_batch && (a.dweight || a.dbias)) {
      const int shift = is_lone ? s.set_shift : s.unit_shift, i = threadIdx.x >> shift;
      Sums sum =
          is_lone ? total : walk.sum_runs(s.repeats, shift, [](Sums sum, int) { return sum; });
      if (i << shift == threadIdx.x && i * s.repeats < walk.columns()) {
        sum.with_x *= units[i].rstd;
        const int64_t row = int64_t{walk.rank} * s.repeats.quotient(s.packs * kSize);
        if (!a.parameters.data) store_parameter_gradients<T>(a, first_unit + i, sum);
        if (a.parameters.data) static_cast<Sums*>(a.parameters.data)[row + first_unit + i] = sum;
      }
    }
    total = walk.sum_team(total);
    if (walk.leads_set()) {
      const Unit<R>& own = units[walk.own_set() * s.set_units];
      total.with_x *= own.rstd;
      if (a.is_batch && walk.rank == 0)
        store_parameter_gradients<T>(a, first_unit + walk.own_set(), total);
      total = total * (R(a.inverse_size) * (is_lone ? own.weight : 1));
      InputGradient<R> line;
      line.take(total, own.rstd);
      sets[walk.own_set()] = {line.intercept, line.slope};
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      const auto [intercept, slope] = sets[s.set_columns.quotient(walk.column(j))];
      mine[j].intercept = intercept, mine[j].slope = slope;
    }
    walk.wrote_parameter_rows();

    walk.sweep_up([&](const auto& step) {
      const auto g = writes_first
                         ? Pack<R, Walk::kRows * kSize>::of([&](int e) { return step.packs[1][e]; })
                         : gradient_of(step);
      if (a.dx)
        walk.store(a.dx, step.index,
                   [&](int e) { return mine[e % kSize].dx(g[e], step.packs[0][e]); });
      if (a.dresidual && !writes_first)
        walk.store(a.dresidual, step.index, [&](int e) { return g[e]; });
    });
  } while (walk.next());
  walk.merge_parameters();
}

bool is_used(const NormProblem& p, const StripTiling& tiling, size_t limit) {
  return !p.frozen && p.dtype != DType::kFloat64 && tiling.fits() &&
         tiling.scratch_size() <= limit && tiling.is_faster_than_two_reads();
}

// A cooperative launch can be refused, and the three kernels then need their least scratch.
size_t scratch_size(const NormProblem& p, size_t limit) {
  const StripTiling tiling(p, limit);
  if (!is_used(p, tiling, limit)) return kPerChannel.scratch_size(p, limit);
  if (!tiling.is_cooperative()) return tiling.scratch_size();
  return std::max(tiling.scratch_size(), kPerChannel.scratch_size(p, 0));
}

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  const StripTiling tiling(p, scratch_size);
  bool has_run = false;
  if (is_used(p, tiling, scratch_size)) {
    StripCall a = strip_call(p, data, tiling, context);
    // If dresidual is not rounded, it is written first, and then stands in for dy and the slope.
    const bool is_exact = size_of(p.dtype) > 2 || p.activation.kind <= Activation::kRelu6;
    if (a.summed[2] && data.dresidual && is_exact && tiling.pack_size() > 1)
      a.again[1] = data.dresidual, a.again[2] = nullptr;
    with_pack(p.dtype, tiling.pack_size(), [&]<class T, int kSize>() {
      if constexpr (sizeof(T) < 8) {
        has_run = launch_strips(p.backward ? backward<T, kSize> : forward<T, kSize>, p, tiling, a,
                                context);
      }
    });
  }
  if (!has_run) kPerChannel.run(p, data, scratch_size, context);
}

}  // namespace

const NormKernel kWholeSets{scratch_size, run};

}  // namespace pyconv::cuda::norm
