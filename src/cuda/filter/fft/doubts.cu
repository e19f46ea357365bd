// Everything after a batch's first round (guard.cuh), in one launch that plain data leaves at once.
//
// Blocks take each step's items from a counter, and wait until all are done. So a block only waits
// for others that are running, however many of them the card holds.
#include "core/conv/element.h"
#include "cuda/filter/fft/outliers.cuh"
#include "cuda/filter/fft/rounds.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::fft {
namespace {

constexpr int kTermsAtOnce = 4;

// In shared memory, after a Review for each pair.
struct Agenda {
  int next;  // item
  int pairs_in_warp[kThreads / 32];
  uint8_t pairs[kMostPairs];  // that take the round
};
constexpr int kAgendaAt = kSharedBytes + kMostPairs * sizeof(Review);
PYCONV_DEVICE Agenda& agenda() { return *shared<Agenda>(kAgendaAt); }

// Lists the pairs that take a round, and returns how many do.
PYCONV_DEVICE int plan(const Arguments& a, Round round) {
  Pair& pair = a.memory.pairs[threadIdx.x];
  const bool takes_it = threadIdx.x < a.pairs && is_wanted(a, pair, round);
  if (takes_it) pair.rounds[round].is_wanted = true;
  const uint32_t lanes = __ballot_sync(~0u, takes_it);
  if (leads_warp()) agenda().pairs_in_warp[threadIdx.x / 32] = __popc(lanes);
  const int count = __syncthreads_count(takes_it);
  int place = __popc(lanes & ((1u << threadIdx.x % 32) - 1));
  for (int warp = 0; takes_it && warp < threadIdx.x / 32; ++warp)
    place += agenda().pairs_in_warp[warp];
  if (takes_it) agenda().pairs[place] = threadIdx.x;
  return count;
}

// Counts the values of each magnitude.
PYCONV_DEVICE void survey(const Item<false>& item) {
  uint32_t* const bins = shared<uint32_t>(0);
  if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
  __syncthreads();
  const int top = exponent_of(peak_of_x(item.pair));
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    item.for_each_input<kPoints>(part, [&](int, const auto& values) {
#pragma unroll
      for (const double x : values) {
        if (x != 0 && isfinite(x))
          atomicAdd(bins + min(unsigned(top - exponent_of(x)) / kBinBits, kBins - 1), 1);
      }
    });
  }
  __syncthreads();
  if (threadIdx.x < kBins && bins[threadIdx.x])
    atomicAdd(item.pair.bins + threadIdx.x, bins[threadIdx.x]);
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
          (w[i] == 0 && a.grid.p.skips_zeros) || (cells[i].is_outside && skips_padding(a.grid.p));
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
  const double need =
      Judge(a, item.pair, item.pair.rounds[kHigh].is_wanted ? kHigh : base_of(item.pair)).need;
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
        int offset[1];
        const double biased[] = {result + item.bias()};
        results.locate(offset, [&](int) { return position; });
        if (leads_warp()) results.store(offset, biased);
      }
    }
  }
}

PYCONV_DEVICE void make_item(const Arguments& a, const Step& step, int number) {
  const int pair =
      step.is_kernel ? 0 : uniform(agenda().pairs[number >> (a.levels - kBlockLevels)]);
  const Item<false> item(a, step, pair, number & (a.blocks_to_a_pair() - 1));
  if (step.round == kSurvey) return survey(item);
  if (step.round == kSettle) return settle(item);
  if (step.kind == Step::kSort) return sort_outliers(item);
  if (step.kind == Step::kSpread) return spread_outliers(item);
  if (step.kind == Step::kForward) return item.forward();
  step.kind == Step::kMultiply ? item.multiply() : item.inverse();
}

__global__ void __launch_bounds__(kThreads, 2) resolve(const __grid_constant__ Arguments a) {
  Batch& batch = *a.memory.batch;
  if (!uniform(batch.has_marks)) return;
  int pairs = 0;
#pragma unroll 1
  for (int i = 0; i < a.step_count; ++i) {
    if (i == 0 || a.steps[i].round != a.steps[i - 1].round)
      pairs = uniform(plan(a, a.steps[i].round));
    if (pairs == 0) continue;
    const int items = a.blocks_to_a_pair() * (a.steps[i].is_kernel ? 1 : pairs);
    if (a.steps[i].kind == Step::kInverse && threadIdx.x < a.pairs) {
      reviews()[threadIdx.x] = Review(a, a.memory.pairs[threadIdx.x], a.steps[i].round);
    }
    int made = 0;
    for (int next = -1;; ++made) {
      if (threadIdx.x == 0) agenda().next = next < 0 ? atomicAdd(batch.taken + i, 1) : next;
      __syncthreads();
      const int number = uniform(agenda().next);
      if (number >= items) break;
      // While plenty are left, it takes the next item early.
      next =
          threadIdx.x == 0 && number + 2 * gridDim.x < items ? atomicAdd(batch.taken + i, 1) : -1;
      make_item(a, a.steps[i], number);
      __syncthreads();
    }
    if (threadIdx.x == 0) {
      __threadfence();
      if (made) atomicAdd(batch.done + i, made);
      while (*static_cast<volatile int*>(batch.done + i) < items) __nanosleep(100);
      __threadfence();
    }
    __syncthreads();
  }
}

}  // namespace

void launch_doubts(const Arguments& a, const Context& context) {
  const int blocks = std::min(a.blocks_to_a_pair() * a.pairs, 2 * a.grid.p.device.multiprocessors);
  launch(resolve, {blocks, kThreads, kAgendaAt + sizeof(Agenda)}, context, a);
}

}  // namespace pyconv::cuda::filter::fft
