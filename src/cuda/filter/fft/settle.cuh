// Sums the terms of the results that are still doubtful, with a warp for each.
//
// It stops once they show that S is large enough, and if they never do, their sum is the result.
// Most doubts lie at the edge of a blank area. There the classes (classes.cuh) pick out the few
// terms that count.
#pragma once

#include "core/conv/element.h"
#include "cuda/filter/fft/patches.cuh"

namespace pyconv::cuda::filter::fft {

enum class Terms { kAll, kNonzero, kBright };

class WindowSum {
 public:
  PYCONV_DEVICE WindowSum(const Item<false>& item, const Tile<true>& tile, int part, int position)
      : a_(item.a), tile_(tile), classes_(item.classes(0)), part_(part), position_(position) {}

  // Returns whether it stopped because their magnitudes had reached `need`.
  PYCONV_DEVICE bool add(Terms which, double need) {
    const bool lists = which != Terms::kAll;
    const Range<int> taps = tile_.taps_that_count(position_);
    // With no list, it goes from the largest tap on.
    const int largest = int(a_.memory.weights->largest);
    int start = largest >= taps.begin && largest < taps.end ? largest : taps.begin;
    const int segments = lists ? a_.kernel[0].quotient(a_.taps) * a_.segments : 1;
#pragma unroll 1
    for (int first = 0, turn = 1; first < segments; first += 32 * kSegmentsAtOnce) {
      if (lists) start = taps_of(first).begin;
      const int count = lists ? make_list(which, first, segments, start) : taps.size();
#pragma unroll 1
      for (int done = 0; done < count; done += 32 * kTermsAtOnce, ++turn) {
        add_some(done, count, [&](int i) {
          return lists ? start + list()[i] : start + i - (start + i < taps.end ? 0 : count);
        });
        if (turn & (turn - 1)) continue;  // it looks ever more seldom
        if (__any_sync(~0u, sum_.total() != sum_.total())) return false;
        if (need < INFINITY && magnitudes() >= need) return true;
      }
    }
    return false;
  }

  PYCONV_DEVICE double total() const { return over_warp(sum_.total(), std::plus()); }
  PYCONV_DEVICE double magnitudes() const { return over_warp(magnitudes_, std::plus()); }

 private:
  static constexpr int kTermsAtOnce = 4, kSegmentsAtOnce = 2;  // to a lane
  static constexpr int kLongestList = 32 * kSegmentsAtOnce * 32;
  static_assert(kThreads / 32 * kLongestList * sizeof(uint16_t) <= kSharedBytes);

  PYCONV_DEVICE static uint16_t* list() {
    return shared<uint16_t>(0) + threadIdx.x / 32 * kLongestList;
  }

  PYCONV_DEVICE Range<int> taps_of(int segment) const {
    const int column = 32 * a_.segments.take(segment), row = segment * a_.kernel[0];
    return {row + column, row + min(column + 32, int(a_.kernel[0]))};
  }

  // Lists some segments' taps that meet such terms, counting from `start`. Returns how many do.
  PYCONV_DEVICE int make_list(Terms which, int first, int segments, int start) const {
    const int lane = threadIdx.x % 32;
    uint32_t masks[kSegmentsAtOnce];
    int firsts[kSegmentsAtOnce], own = 0;
#pragma unroll
    for (int i = 0; i < kSegmentsAtOnce; ++i) {
      const int segment = first + 32 * i + lane;
      const Range<int> taps = taps_of(min(segment, segments - 1));
      const auto [re, im] =
          classes_from(a_, classes_, position_ + a_.memory.tap_places[taps.begin]).parts;
      const auto [low, high] = part_ ? im : re;
      masks[i] = (which == Terms::kBright ? high : high | low) & ~0u >> (32 - taps.size());
      if (segment >= segments) masks[i] = 0;
      firsts[i] = taps.begin - start, own += __popc(masks[i]);
    }
    if (!__any_sync(~0u, own)) return 0;
    int end = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0u, end, distance);
      if (lane >= distance) end += before;
    }
    __syncwarp();
    uint16_t* next = list() + end - own;
#pragma unroll
    for (int i = 0; i < kSegmentsAtOnce; ++i) {
#pragma unroll 1
      for (uint32_t mask = masks[i]; mask; mask &= mask - 1) *next++ = firsts[i] + __ffs(mask) - 1;
    }
    __syncwarp();
    return __shfl_sync(~0u, end, 31);
  }

  // The terms of tap(first), tap(first + 1) and so on, but not from tap(count) on.
  PYCONV_DEVICE void add_some(int first, int count, auto tap) {
    const FilterProblem& p = a_.grid.p;
    first += threadIdx.x % 32;
    Cell cells[kTermsAtOnce];
    double x[kTermsAtOnce], w[kTermsAtOnce], terms = 0;
    int places[kTermsAtOnce];
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      const int number = tap(min(first + 32 * i, count - 1));
      places[i] = a_.memory.tap_places[number], w[i] = a_.memory.taps[number];
    }
    tile_.locate(cells, [&](int i) { return position_ + places[i]; });
    gather(p, a_.data.x, cells, x);
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      const bool is_skipped =
          (w[i] == 0 && p.skips_zeros) || (cells[i].is_outside && skips_padding(p));
      if (first + 32 * i < count && !is_skipped)
        terms += x[i] * w[i], magnitudes_ += fabs(x[i] * w[i]);
    }
    sum_.add(terms);
  }

  const Arguments& a_;
  const Tile<true>& tile_;
  const PairClasses* classes_;
  int part_, position_;
  BlockedSum<double> sum_;
  double magnitudes_ = 0;
};

// The final value of a doubtful result.
PYCONV_DEVICE double settled(const Item<false>& item, const Tile<true>& tile, int part,
                             int position, bool is_faint, double need, const Judge& of_faint) {
  const double result = item.doubtful_result(part, position);
  const bool is_a_part = lacks_bright_terms(item.pair) && !is_faint;
  if (is_faint) need = of_faint.need;
  if (is_a_part || !isfinite(result)) need = INFINITY;
  Terms terms = item.pair.has_blank_windows ? Terms::kNonzero : Terms::kAll;
  if (is_a_part && isfinite(result)) terms = Terms::kBright;
#pragma unroll 1
  for (;; terms = Terms::kNonzero) {
    WindowSum sum(item, tile, part, position);
    if (sum.add(terms, need)) return result;
    const double total = sum.total();
    if (terms != Terms::kBright) return total;
    if (of_faint.admits(fabs(result) + sum.magnitudes()))
      return of_faint.snapped_sum(result, total);
  }
}

// Neighbouring threads' marks go to different warps, as doubts come in clusters.
PYCONV_DEVICE void settle(const Item<false>& item) {
  const Arguments& a = item.a;
  const auto thread_of = [](int lane) { return lane * (kThreads / 32) + threadIdx.x / 32; };
  const Marks own = item.marks()[thread_of(threadIdx.x % 32)];
  if (!__any_sync(~0u, own.doubtful)) return;
  const double need =
      Judge(a, item.pair, item.pair.rounds[kHigh].is_wanted ? kHigh : base_of(item.pair)).need;
  const Judge of_faint(a, item.pair, kFaint);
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
        const double result =
            settled(item, inputs, part, position, faint >> lane & 1, need, of_faint);
        int offset[1];
        const double biased[] = {result + item.bias()};
        results.locate(offset, [&](int) { return position; });
        if (leads_warp()) results.store(offset, biased);
      }
    }
  }
}

}  // namespace pyconv::cuda::filter::fft
