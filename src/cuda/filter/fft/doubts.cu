// Everything after a batch's first round (guard.cuh), in one launch that plain data leaves at once.
//
// Blocks take each step's items from a counter, and wait until all are done. So a block only waits
// for others that are running, however many of them the card holds.
#include "core/conv/element.h"
#include "cuda/filter/fft/item.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::fft {
namespace {

constexpr int kTermsAtOnce = 4;

// Decides which pairs take the round, or the last three. The round counts the doubts again.
PYCONV_DEVICE void plan(const Arguments& a, Round round) {
  for (int i = threadIdx.x; i < a.pairs; i += kThreads) {
    Pair& pair = a.memory.pairs[i];
    if (!is_wanted(a, pair, round)) continue;
    for (int r = round; r <= (round == kLowW ? kHigh : round); ++r)
      pair.wants[r] = a.memory.batch->wants[r] = true;
    pair.doubts = 0;
    atomicOr(&a.memory.batch->kinds, pair.kinds);
  }
}

// Finds the level of a pair's faint values.
PYCONV_DEVICE void survey(const Item<false>& item) {
  const double limit = kFaintShare * peak_of_x(item.pair);
  int count = 0, exponents = 0;
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    item.for_each_input(part, [&](int, const auto& values) {
#pragma unroll
      for (const double x : values) {
        if (x != 0 && fabs(x) < limit) ++count, exponents += __double2hiint(fabs(x)) >> 20;
      }
    });
  }
  report_count(item.pair.faint_count, count);
  report_count(item.pair.faint_exponents, exponents);
}

// A warp sums a window's terms, from the largest tap on. It gives `result` once they reach `need`.
PYCONV_DEVICE double settled(const Arguments& a, const Tile<true>& tile, int position,
                             double result, double need) {
  const Range<int> taps = tile.taps_that_count(position);
  const int largest = int(a.memory.weights->largest), count = taps.size();
  const int start = largest >= taps.begin && largest < taps.end ? largest : taps.begin;
  const bool may_stand = isfinite(result) && need < INFINITY;
  BlockedSum<double> sum;
  double magnitudes = 0;
#pragma unroll 1
  for (int done = 0, turn = 1; done < count; done += 32 * kTermsAtOnce, ++turn) {
    Cell cells[kTermsAtOnce];
    double x[kTermsAtOnce], w[kTermsAtOnce], terms = 0;
    int places[kTermsAtOnce];
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      const int step = min(done + 32 * i + int(threadIdx.x % 32), count - 1);
      const int tap = start + step - (start + step < taps.end ? 0 : count);
      places[i] = a.memory.tap_places[tap], w[i] = a.memory.taps[tap];
    }
    tile.locate(cells, [&](int i) { return position + places[i]; });
    gather(a.grid.p, a.data.x, cells, x);
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      const bool is_skipped =
          (w[i] == 0 && a.grid.p.skips_zeros) || (cells[i].is_outside && a.skips_padding);
      if (done + 32 * i + int(threadIdx.x % 32) < count && !is_skipped)
        terms += x[i] * w[i], magnitudes += fabs(x[i] * w[i]);
    }
    sum.add(terms);
    if (turn & (turn - 1)) continue;  // it looks ever more seldom
    if (__any_sync(~0u, sum.total() != sum.total())) break;
    if (may_stand && over_warp(magnitudes, std::plus()) >= need) return result;
  }
  return over_warp(sum.total(), std::plus());
}

// Neighbouring threads' marks go to different warps, as doubts come in clusters.
PYCONV_DEVICE void settle(const Item<false>& item) {
  const Arguments& a = item.a;
  const auto thread_of = [](int lane) { return lane * (kThreads / 32) + threadIdx.x / 32; };
  const Marks own = item.marks()[thread_of(threadIdx.x % 32)];
  if (!__any_sync(~0u, own.doubtful)) return;
  const double need = Judge(a, item.pair, item.pair.wants[kHigh] ? kHigh : kValues).need;
  const double faint_need = Judge(a, item.pair, kFaint).need;
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    const Tile<true> inputs(a, item.pair_index, part);
    const Tile<false> results(a, item.pair_index, part);
#pragma unroll 1
    for (int j = 0; j < kPoints; ++j) {
      const uint32_t bit = 1u << (part * kPoints + j), faint = __ballot_sync(~0u, own.faint & bit);
#pragma unroll 1
      for (uint32_t lanes = __ballot_sync(~0u, own.doubtful & bit); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1, position = item.block.position<0>(j, thread_of(lane));
        const double result = settled(a, inputs, position, item.doubtful_result(part, position),
                                      faint >> lane & 1 ? faint_need : need);
        Cell cell[1];
        results.locate(cell, [&](int) { return position; });
        if (leads_warp()) store(a.grid.p, a.data.y, cell[0].offset, result + item.bias());
      }
    }
  }
}

PYCONV_DEVICE void make_item(const Arguments& a, const Step& step, int number) {
  if (step.kind == Step::kPlan) return plan(a, step.round);
  const Item<false> item(a, step, number);
  if (!step.is_kernel &&
      !(step.kind == Step::kSettle ? item.pair.has_marks : item.pair.wants[step.round]))
    return;
  if (step.kind == Step::kSurvey) return survey(item);
  if (step.kind == Step::kForward) return item.forward();
  if (step.kind == Step::kMultiply) return item.multiply();
  step.kind == Step::kSettle ? settle(item) : item.inverse();
}

__global__ void __launch_bounds__(kThreads, 2) resolve(const __grid_constant__ Arguments a) {
  Batch& batch = *a.memory.batch;
  if (!batch.has_marks) return;
  int& next = *reinterpret_cast<int*>(ptx::shared_memory() + kSharedBytes);
#pragma unroll 1
  for (int i = 0; i < a.step_count; ++i) {
    const Step step = a.steps[i];
    if (step.kind != Step::kPlan && step.kind != Step::kSettle && !batch.wants[step.round])
      continue;
    const int items =
        step.kind == Step::kPlan ? 1 : a.blocks_to_a_pair() * (step.is_kernel ? 1 : a.pairs);
    int made = 0;
    for (;; ++made) {
      if (threadIdx.x == 0) next = atomicAdd(batch.taken + i, 1);
      __syncthreads();
      if (next >= items) break;
      make_item(a, step, next);
      __syncthreads();
    }
    if (threadIdx.x == 0) {
      __threadfence();
      if (made) atomicAdd(batch.done + i, made);
      while (*static_cast<volatile int*>(batch.done + i) < items) __nanosleep(200);
      __threadfence();
    }
    __syncthreads();
  }
}

}  // namespace

void launch_doubts(const Arguments& a, const Context& context) {
  const int blocks = std::min(a.blocks_to_a_pair() * a.pairs, 2 * a.grid.p.device.multiprocessors);
  launch(resolve, {blocks, kThreads, kSharedBytes + sizeof(int)}, context, a);
}

}  // namespace pyconv::cuda::filter::fft
