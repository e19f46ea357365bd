// Everything after a batch's first round (guard.cuh), in one launch that plain data leaves at once.
//
// Blocks take each step's items from a counter, and wait until all are done. So a block only waits
// for others that are running, however many of them the card holds.
#include "cuda/filter/fft/outliers.cuh"
#include "cuda/filter/fft/patches.cuh"
#include "cuda/filter/fft/rounds.cuh"
#include "cuda/filter/fft/settle.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::fft {
namespace {

// In shared memory, after a Review for each pair.
struct Agenda {
  int ticket;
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

// Counts the values of each magnitude. Or it writes their classes for a census, or copies them for
// the patches.
PYCONV_DEVICE void survey(const Item<false>& item) {
  if (item.round == kPatches) classify_columns(item);
  uint32_t* const bins = shared<uint32_t>(0);
  if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
  __syncthreads();
  const int top = exponent_of(peak_of_x(item.pair));
  const Census census(item.a, item.pair);
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    item.for_each_input(part, [&](int first, const auto& values) {
      if (item.round == kPatches) return copy_for_patches(item, part, first, values);
      if (item.round == kCensus) {
        PairClasses* const words = item.classes(0) + item.block.position<0>(first) / 32;
#pragma unroll
        for (int k = 0; k < item.kAtOnce; ++k) {
          const Classes classes = classes_of_lanes(census.class_of(values[k]));
          if (leads_warp()) words[k * kThreads / 32].parts[part] = classes;
        }
        return;
      }
#pragma unroll
      for (const double x : values) {
        if (x != 0 && isfinite(x))
          atomicAdd(bins + min(unsigned(top - exponent_of(x)) / kBinBits, kBins - 1), 1);
      }
    });
  }
  __syncthreads();
  if (threadIdx.x < kBins && bins[threadIdx.x])
    atomicAdd((item.round == kSample ? item.pair.sample : item.pair.bins) + threadIdx.x,
              bins[threadIdx.x]);
}

// A step has 2^this items for each pair. A widening has little to do for each point.
PYCONV_DEVICE int item_bits(const Arguments& a, const Step& step) {
  if (step.round == kSample) return 0;
  return max(a.levels - kBlockLevels - (step.kind == Step::kWiden ? 3 : 0), 0);
}

PYCONV_DEVICE void widen_classes(const Item<false>& item) {
  const int count = 1 << (item.a.levels - 5), turn = item.step.widenings;
#pragma unroll 1
  for (int word = item.index * kThreads + threadIdx.x; word < count;
       word += kThreads << item_bits(item.a, item.step)) {
    item.classes(turn + 1)[word] =
        widened(item.a, item.classes(turn), word, item.a.widenings[turn]);
  }
}

PYCONV_DEVICE bool sums_patches(const Step& step) {
  return step.round == kPatches && step.kind == Step::kOther;
}

// Most patches have no doubts, so warps take them one by one. An item lasts until none is left.
PYCONV_DEVICE void sum_patches(const Arguments& a, const Step& step, int pairs) {
  for (;;) {
    int ticket = __shfl_sync(~0u, leads_warp() ? atomicAdd(&a.memory.batch->patches, 1) : 0, 0);
    const int number = a.patches.count.take(ticket);
    if (ticket >= pairs) return;
    Patch(Item<false>(a, step, agenda().pairs[ticket], 0), number).make();
  }
}

PYCONV_DEVICE void make_item(const Arguments& a, const Step& step, int pairs, int number) {
  if (sums_patches(step)) return sum_patches(a, step, pairs);
  const int bits = item_bits(a, step);
  const int pair = step.is_kernel ? 0 : uniform(agenda().pairs[number >> bits]);
  const Item<false> item(a, step, pair, number & ((1 << bits) - 1));
  if (step.round <= kSurvey || step.kind == Step::kClassify || step.kind == Step::kCopy)
    return survey(item);
  if (step.kind == Step::kWiden) return widen_classes(item);
  if (step.round == kSettle) return settle(item);
  if (step.kind == Step::kSort) return sort_outliers(item);
  if (step.kind == Step::kSpread) return spread_outliers(item);
  if (step.kind == Step::kLookUp && !(item.pair.kinds & kNotFinite)) return item.mark_blanks();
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
    const Step::Kind kind = a.steps[i].kind;
    const bool has_two_ways = a.steps[i].round == kCensus && kind != Step::kClassify;
    if (has_two_ways && uniform(counts_every_tap(a)) != (kind >= Step::kWiden)) continue;
    const int items = sums_patches(a.steps[i])
                          ? gridDim.x
                          : (a.steps[i].is_kernel ? 1 : pairs) << item_bits(a, a.steps[i]);
    if ((kind == Step::kInverse || kind == Step::kLookUp || kind == Step::kCopy) &&
        threadIdx.x < a.pairs) {
      reviews()[threadIdx.x] =
          Review(a, a.memory.pairs[threadIdx.x], kind == Step::kCopy ? kFaint : a.steps[i].round);
    }
    // The first tickets are for several items each, which leaves the last few to even things out.
    const int blocks = gridDim.x,
              share = a.steps[i].round == kSettle ? 1 : max(items / blocks - 1, 1);
    int made = 0;
    for (int number = share * blocks;; ++made, number += blocks) {
      if (number >= share * blocks) {
        if (threadIdx.x == 0) agenda().ticket = atomicAdd(batch.taken + i, 1);
        __syncthreads();
        number = uniform(agenda().ticket);
        number += number < blocks ? 0 : (share - 1) * blocks;
      }
      if (number >= items) break;
      make_item(a, a.steps[i], pairs, number);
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
