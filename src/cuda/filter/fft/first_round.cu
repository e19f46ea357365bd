// The launches of a batch's first round. arguments.h describes them.
#include "cuda/filter/fft/item.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::fft {
namespace {

// For the first batch, it also makes the twiddles and surveys w.
__global__ void __launch_bounds__(kThreads) start(const __grid_constant__ Arguments a) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  for (int i = thread; i < a.pairs; i += threads) a.memory.pairs[i] = {};
  if (thread == 0) *a.memory.batch = {};
  if (a.first_pair > 0) return;
  for (int i = thread; i < 1 << (a.levels - 2); i += threads)
    a.memory.roots[i] = twiddle_of(i / 4 << i % 4);
  if (blockIdx.x >= kWeightBlocks) return;
  if (thread == 0) a.memory.taps[a.taps] = 0;

  const FilterProblem& p = a.grid.p;
  Weights own{};
  for (int tap = thread; tap < a.taps; tap += kWeightBlocks * kThreads) {
    int64_t offset = 0;
    int rest = tap, place = 0, inner = 1;
    for_each_axis(a, [&](int i) {
      const int digit = a.kernel[i].take(rest);
      offset += digit * p.axes[i].w_stride, place += digit * inner, inner *= a.held[i];
    });
    const double w = read<double>(p.w_type, a.data.w, offset);
    a.memory.taps[tap] = w, a.memory.tap_places[tap] = place;
    merge(own, {fabs(w), w * w, uint64_t{__float_as_uint(w) & INT32_MAX} << 32 | tap, kind_of(w)});
  }
  report_weights(a.memory.shares[thread / 32], own);
}

template <Step::Kind kKind>
__global__ void __launch_bounds__(kThreads, 2) transform(const __grid_constant__ Arguments a) {
  // The blocks run backwards in the middle step, to start on what the L2 cache still holds.
  const int number = kKind == Step::kMultiply ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const Item<true> item(a, a.steps[0], number >> (a.levels - kBlockLevels),
                        number & (a.blocks_to_a_pair() - 1));
  if (kKind != Step::kForward && a.memory.batch->has_stars && !item.step.is_kernel &&
      skips_first_round(a, item.pair)) {
    if (item.index > 0 || threadIdx.x > 0) return;
    item.pair.has_no_results = a.memory.batch->has_marks = true;
    if (item.pair.kinds & kNotFinite) a.memory.batch->is_spoilt = true;
    return;
  }
  if (kKind == Step::kForward) item.forward();
  if (kKind == Step::kMultiply) item.multiply();
  if (kKind == Step::kInverse) item.inverse();
}

}  // namespace

void launch_start(const Arguments& a, const Context& context) {
  const int blocks = a.first_pair ? 1 : std::max(2 * a.blocks_to_a_pair(), kWeightBlocks);
  launch(start, {blocks, kThreads}, context, a);
}

void launch_step(const Arguments& a, const Context& context) {
  const Step& step = a.steps[0];
  const auto kernel = step.kind == Step::kForward    ? transform<Step::kForward>
                      : step.kind == Step::kMultiply ? transform<Step::kMultiply>
                                                     : transform<Step::kInverse>;
  launch(kernel,
         {a.blocks_to_a_pair() * (step.is_kernel ? 1 : a.pairs), kThreads,
          kSharedBytes + sizeof(Review)},
         context, a);
}

}  // namespace pyconv::cuda::filter::fft
