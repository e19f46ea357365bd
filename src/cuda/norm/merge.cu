// Threads  the threads that share a result take its partial sums in turn, and then combine in a
//          tree. The more partial sums a result has, the fewer results a block has.
#include "cuda/launch.cuh"
#include "cuda/norm/affine.cuh"
#include "cuda/norm/merge.h"
#include "cuda/norm/sums.cuh"

namespace pyconv::cuda::norm {
namespace {

// Results that each cover some consecutive channels, of one sample or of all.
struct Results {
  int count, terms, lanes;
  Divisor<int> in_sample, run, outer;

  Results() = default;
  Results(const Partials& p, int channels, bool of_all_samples)
      : in_sample(p.channels / channels),
        run(channels * p.repeats),
        outer(p.folds * (of_all_samples ? p.samples : 1)) {
    count = in_sample * (of_all_samples ? 1 : p.samples), terms = p.splits * outer * run;
    lanes = kThreads / std::min<int>(kThreads, std::bit_ceil<unsigned>(ceil_div(terms, 4)));
  }
  PYCONV_INLINE int blocks() const { return ceil_div(count, lanes); }
};

// Calls finish(result, sum) for each of this block's results. `weigh(partial, slot)` is a term.
template <class Sum, class Weigh, class Finish>
PYCONV_DEVICE void merge(const Partials& p, const Results& r, int block, Weigh weigh,
                         Finish finish) {
  __shared__ Sum shared[kThreads];
  const Place at{r.lanes, kThreads / r.lanes, int(threadIdx.x % r.lanes),
                 int(threadIdx.x / r.lanes)};
  const int result = block * r.lanes + at.lane, terms = result < r.count ? r.terms : 0;
  const int row_size = p.channels * p.repeats, slots = p.slots();
  int sample = result;
  const int first_in_row = r.in_sample.take(sample) * r.run;
  const auto term = [&](int index) {
    if (index >= terms) return Sum{};
    const int in_run = r.run.take(index), row = sample * p.folds + r.outer.take(index);
    const int slot = row * row_size + first_in_row + in_run;
    return weigh(static_cast<const Sum*>(p.data)[index * slots + slot], slot);
  };
  Sum sum[1] = {};
#pragma unroll 1
  for (int i = at.row_lane, gap = at.row_lanes; i < terms; i += 4 * gap) {
    const Sum four[] = {term(i), term(i + gap), term(i + 2 * gap), term(i + 3 * gap)};
    sum[0] = sum[0] + ((four[0] + four[1]) + (four[2] + four[3]));
  }
  sum_rows(sum, 1, at, shared);
  if (at.row_lane == 0 && terms > 0) finish(result, shared[at.lane]);
}

struct Merging : Call {
  Partials partials;
  Results sets, channels;
  double momentum;
  void* set_means;
};

template <class T>
__global__ void __launch_bounds__(kThreads) merge_moments_kernel(const Merging a) {
  using R = Wide<T>;
  const auto finish = [&](int set, const Moments<R>& m) { record<T>(a, set, {a, m}, a.momentum); };
  merge<Moments<R>>(a.partials, a.sets, blockIdx.x, [](Moments<R> m, int) { return m; }, finish);
}

// The first blocks take the sets, and the rest the channels.
template <class T>
__global__ void __launch_bounds__(kThreads) merge_gradients_kernel(const Merging a) {
  using Sums = GradientSums<Wide<T>>;
  const int set_blocks = a.set_means ? a.sets.blocks() : 0;
  if (blockIdx.x < set_blocks) {
    merge<Sums>(
        a.partials, a.sets, blockIdx.x,
        [&](Sums s, int slot) { return s * weight_of<T>(a, a.partials.owner(slot).channel)[0]; },
        [&](int set, Sums s) { static_cast<Sums*>(a.set_means)[set] = s * a.inverse_size; });
  } else {
    merge<Sums>(
        a.partials, a.channels, blockIdx.x - set_blocks, [](Sums s, int) { return s; },
        [&](int channel, Sums s) { store_parameter_gradients<T>(a, channel, s); });
  }
}

Merging merging(const NormProblem& p, const NormData& data, const Partials& partials) {
  return {{p, data},
          partials,
          {partials, partials.group_channels, false},
          {partials, 1, true},
          p.momentum};
}

size_t parameter_row_size(const NormProblem& p) { return p.channels * 2 * wide_size(p.dtype); }

}  // namespace

void merge_moments(const NormProblem& p, const NormData& data, const Partials& partials,
                   const Context& context) {
  const Merging a = merging(p, data, partials);
  with_float_type(p.dtype, [&]<class T>() {
    launch(merge_moments_kernel<T>, {a.sets.blocks(), kThreads}, context, a);
  });
}

void merge_gradients(const NormProblem& p, const NormData& data, const Partials& partials,
                     void* set_means, const Context& context) {
  if (!set_means && !p.wants_parameter_gradients) return;
  Merging a = merging(p, data, partials);
  a.set_means = set_means;
  const int blocks =
      (set_means ? a.sets.blocks() : 0) + (p.wants_parameter_gradients ? a.channels.blocks() : 0);
  with_float_type(p.dtype, [&]<class T>() {
    launch(merge_gradients_kernel<T>, {blocks, kThreads}, context, a);
  });
}

size_t parameter_scratch_size(const NormProblem& p, int64_t blocks, size_t limit) {
  if (!p.backward || !p.wants_parameter_gradients) return 0;
  const size_t row_size = parameter_row_size(p);
  blocks = std::min(blocks, kIntLimit / p.channels);
  return std::clamp<size_t>(limit / row_size, 1, blocks) * row_size;
}

Partials parameter_partials(const NormProblem& p, int64_t blocks, size_t scratch_size,
                            const Context& context) {
  if (scratch_size == 0) return {.splits = int(blocks)};
  blocks = std::min<int64_t>(blocks, scratch_size / parameter_row_size(p));
  return {context.scratch, int(blocks), 1, 1, p.channels, 1, 1};
}

}  // namespace pyconv::cuda::norm
