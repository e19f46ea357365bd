// One block's share of a step of a round: 4,096 points of one pair, or of the kernel.
#pragma once

#include "cuda/filter/fft/classes.cuh"
#include "cuda/filter/fft/guard.cuh"
#include "cuda/filter/fft/reports.cuh"
#include "cuda/filter/fft/tile.cuh"
#include "cuda/filter/fft/transform.cuh"

namespace pyconv::cuda::filter::fft {

// In shared memory, after that of a transform. The first round has one, and the others one for each
// pair.
PYCONV_DEVICE Review* reviews() { return shared<Review>(kSharedBytes); }

// The first round has code of its own, as it takes nearly all the time on plain data.
template <bool kFirstRound>
class Item {
 public:
  static constexpr int kAtOnce = 8;  // points, which is what the registers allow

  PYCONV_DEVICE Item(const Arguments& a, const Step& step, int pair_index, int index)
      : a(a),
        step(step),
        round(kFirstRound ? kValues : step.round),
        pair_index(pair_index),
        index(index),
        pair(a.memory.pairs[pair_index]),
        block(a, step, index) {}

  // Some levels above the last 12. The first such step reads x, or w.
  PYCONV_DEVICE void forward() const {
    Complex* const points = signal();
    Points v = {};
    if (step.top_level < a.levels) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = points[block.position<0>(j)];
    } else if (step.is_kernel) {
      load_kernel(v);
    } else {
      load_pair(v);
    }
    block.forward<1>(v);
#pragma unroll
    for (int j = 0; j < kPoints; ++j) points[block.position<1>(j)] = v[j];
  }

  // The last 12 levels, the product, and back. A kernel's spectrum stays in the threads' own order.
  PYCONV_DEVICE void multiply() const {
    if (round == kOutliers && pair.least_outlier == 0) return;  // the signal is all zeros
    const int first = index * kThreads * kPoints + threadIdx.x;
    Complex* const row = signal() + first;
    const Complex* const spectrum = a.memory.spectra[!transforms_plain_w(round)] + first;
    Points v;
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = row[j * kThreads];
    block.forward<2>(v);

    const double scale = __hiloint2double((1023 - a.levels) << 20, 0);
    if (measures_peaks(a.grid.p, round)) {
      Peak peak;
#pragma unroll
      for (int j = 0; j < kPoints; ++j) peak.take(fabs(v[j].re) + fabs(v[j].im));
      if (step.is_kernel)
        peak.report(kFirstRound ? a.memory.weights->peak : a.memory.batch->kernel_peak, scale);
      if (!step.is_kernel) peak.report(pair.rounds[round].spectrum);
    }
    if (step.is_kernel) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = {v[j].re * scale, v[j].im * -scale};
    } else {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = v[j] * spectrum[j * kThreads];
      block.inverse<2>(v);
    }
#pragma unroll
    for (int j = 0; j < kPoints; ++j) row[j * kThreads] = v[j];
  }

  PYCONV_DEVICE void inverse() const {
    const bool is_last = step.top_level == a.levels, only_measures = step.kind == Step::kMeasure;
    if (only_measures && !measures_y(a, pair, round)) return;
    Complex* const points = signal();
    Points v;
    Marks own{};
    if (!kFirstRound && is_last && !only_measures) own = marks_so_far();
    if (!kFirstRound && step.kind == Step::kLookUp) {
      look_up_classes(v);
    } else {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = points[block.position<1>(j)];
      // This is ready by the transform's first barrier.
      if (kFirstRound && is_last && !only_measures && threadIdx.x == 0)
        review() = Review(a, pair, round);
      block.inverse<1>(v);
    }
    if (!is_last) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) points[block.position<0>(j)] = v[j];
      return;
    }
    const bool measures = only_measures || round == kLowW || round == kLowX;
    Peak peak;
#pragma unroll
    for (int j = 0; j < kPoints && measures; ++j) peak.take(v[j].re), peak.take(v[j].im);
    if constexpr (kFirstRound) {
      if (!only_measures) judge_first(v);
    } else {
      if (!only_measures) judge_again(v, own);
    }
    if (measures) peak.report(pair.rounds[round].y);
  }

  // The end of a census by bitmaps, if x is finite. Only the results of empty windows change.
  PYCONV_DEVICE void mark_blanks() const {
    const Marks own = marks()[threadIdx.x];
    Classes held{};  // in the order of the marks
#pragma unroll
    for (int j = 0; j < kPoints; ++j) {
      const unsigned position = block.position<0>(j), bit = position % 32;
      const auto [re, im] = classes(step.widenings)[position / 32].parts;
      held.low |= ((re.low >> bit & 1) | (im.low >> bit & 1) << kPoints) << j;
      held.high |= ((re.high >> bit & 1) | (im.high >> bit & 1) << kPoints) << j;
    }
    const uint32_t blank = own.doubtful & ~held.high, empty = blank & ~held.low;
    marks()[threadIdx.x] = {own.doubtful & ~empty, blank & ~empty};
    report_census(blank & ~empty, blank);
    report(-__popc(empty), __popc(own.doubtful & ~blank), 0);
    const double zero[] = {0 + bias()};
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      uint32_t left = empty >> part * kPoints & ((1 << kPoints) - 1);
      if (!left) continue;
      const Tile<false> tile(a, pair_index, part);
#pragma unroll 1
      for (int offset[1]; left; left &= left - 1) {
        tile.locate(offset, [&](int) { return block.position<0>(__ffs(left) - 1); });
        tile.store(offset, zero);
      }
    }
  }

  // Calls visit(j, values) for the thread's points of one tile, some at a time from the j-th on.
  PYCONV_DEVICE void for_each_input(int part, auto visit) const {
    const Tile<true> tile(a, pair_index, part);
#pragma unroll 1
    for (int first = 0; first < kPoints; first += kAtOnce) {
      Cell cells[kAtOnce];
      double values[kAtOnce];
      tile.locate(cells, [&](int k) { return block.position<0>(first) + block.step(k); });
      gather(a.grid.p, a.data.x, cells, values);
      visit(first, values);
    }
  }

  PYCONV_DEVICE Marks* marks(int of_block) const {
    return a.memory.marks + (int64_t{pair_index} << a.levels) / kPoints + of_block * kThreads;
  }
  PYCONV_DEVICE Marks* marks() const { return marks(index); }
  // Where the marks of the result at this position are, and which of its thread's points it is.
  PYCONV_DEVICE std::pair<Marks*, int> marks_of(int position) const {
    const auto [owner, point] = block.owner_of(position);
    return {marks(owner) + point % kThreads, point / kThreads};
  }
  PYCONV_DEVICE Complex* doubtful_results() const {
    return a.memory.signals[0] + (int64_t{pair_index} << a.levels);
  }
  PYCONV_DEVICE double& doubtful_result(int part, int position) const {
    return reinterpret_cast<double*>(doubtful_results() + position)[part];
  }
  PYCONV_DEVICE int outlier_count() const { return min(pair.outliers, a.most_outliers()); }
  // As they were found, or sorted.
  PYCONV_DEVICE Outlier* outliers(int list) const {
    return a.memory.outliers + (2 * pair_index + list) * a.most_outliers();
  }
  // After so many widenings.
  PYCONV_DEVICE PairClasses* classes(int widenings) const {
    if (widenings == 0) return a.memory.classes + (int64_t{2 * pair_index} << (a.levels - 5));
    return reinterpret_cast<PairClasses*>(signal()) + (widenings % 2 << (a.levels - 5));
  }
  PYCONV_DEVICE PairClasses* column_classes() const { return classes(0) + (1 << (a.levels - 5)); }
  PYCONV_DEVICE double* copy_of_x(int part) const {
    return reinterpret_cast<double*>(signal()) + (int64_t{part} << a.levels);
  }
  PYCONV_DEVICE double bias() const {
    return a.bias ? read<double>(a.grid.p.y_type, a.bias, 0) : 0;
  }

  const Arguments& a;
  const Step step;
  const Round round;
  const int pair_index, index;
  Pair& pair;
  const Block block;

 private:
  PYCONV_DEVICE Review& review() const { return reviews()[kFirstRound ? 0 : pair_index]; }
  PYCONV_DEVICE Complex* signal() const {
    if (step.is_kernel) return a.memory.spectra[!kFirstRound];
    return a.memory.signals[!kFirstRound] + (int64_t{pair_index} << a.levels);
  }

  PYCONV_DEVICE bool is_first_look() const { return round == kOutliers && pair.has_no_results; }
  PYCONV_DEVICE Marks marks_so_far() const {
    return is_first_look() ? Marks{~0u} : marks()[threadIdx.x];
  }

  // Gives counts such as the census's transform would.
  PYCONV_DEVICE void look_up_classes(Points& v) const {
    const Census census(a, pair);
    const PairClasses* const words = classes(step.widenings);
#pragma unroll
    for (int j = 0; j < kPoints; ++j) {
      const unsigned position = block.position<0>(j);
      const auto [re, im] = words[position / 32].parts;
      v[j] = {census.count_of(class_at(re, position % 32)),
              census.count_of(class_at(im, position % 32))};
    }
  }

  PYCONV_DEVICE void load_kernel(Points& v) const {
    if (kFirstRound && index == 0 && threadIdx.x < 32) {
      Weights own{};
      for (int i = threadIdx.x; i < kWeightShares; i += 32) merge(own, a.memory.shares[i]);
      report_weights(*a.memory.weights, own);
    }
#pragma unroll 4
    for (int j = 0; j < kPoints; ++j) {
      int rest = block.position<0>(j), tap = 0, inner = 1;
      bool is_tap = rest < a.volume;
      for_each_axis(a, [&](int i) {
        const int digit = a.held[i].take(rest);
        is_tap &= digit < a.kernel[i], tap += digit * inner, inner *= a.kernel[i];
      });
      Block::slot(j) = !is_tap       ? 0
                       : kFirstRound ? a.memory.taps[tap]
                                     : part_of_w(a, round, a.memory.taps[tap]);
    }
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = {Block::slot(j), 0};
  }

  PYCONV_DEVICE void load_pair(Points& v) const {
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      for_each_input(part, [&](int first, const auto& values) {
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) Block::slot(first + k) = values[k];
      });
      if (round == kOutliers) list_outliers(part);
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = {v[j].im, Block::slot(j)};
    }
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) visit(v[j].re), visit(v[j].im);
    };
    if constexpr (!kFirstRound) take_part_of_x(a, pair, round, for_each);
    Peak peak;
    for_each([&](double x) { peak.take(x); });
    if constexpr (kFirstRound) {
      uint32_t kinds = 0, high_words = 0;
      if (!peak.is_finite()) {
        peak = Peak();
        for_each([&](double& x) {
          if (!isfinite(x)) kinds |= x != x ? kNaN : x > 0 ? kPlusInfinity : kMinusInfinity, x = 0;
          peak.take(x);
        });
      }
      if (!(a.memory.weights->kinds & kFraction))
        for_each([&](double x) { kinds |= rint(x) != x ? kFraction : 0; });
      for_each([&](double x) { high_words |= __double2hiint(x); });
      report_bits(pair.kinds, kinds | (high_words >> 31) * kNegative);
      report_stars(peak);
    }
    peak.report(pair.rounds[round].x);
  }

  // A thread's points lie all over the tiles, so some thread of a warp sees nothing but sky.
  PYCONV_DEVICE void report_stars(Peak peak) const {
    const Peak sky = peak.least();
    sky.report_once(pair.sky);
    const int stars = __popc(__ballot_sync(~0u, peak.dwarfs(sky)));
    if (leads_warp() && stars) atomicAdd(&pair.stars, stars), a.memory.batch->has_stars = true;
  }

  // From the slots.
  PYCONV_DEVICE void list_outliers(int part) const {
    const double least = pair.least_outlier;
#pragma unroll 2
    for (int j = 0; j < kPoints; ++j) {
      const double x = Block::slot(j);
      if (fabs(x) < least || x == 0 || !isfinite(x)) continue;
      const int i = atomicAdd(&pair.outliers, 1);
      if (i < a.most_outliers()) outliers(0)[i] = {x, 2 * block.position<0>(j) + part};
    }
  }

  // Calls visit(marks' shift, offsets, results, kept) for some results at a time, and stores those
  // whose offsets it leaves inside. kept(k) is where the k-th waits while it is doubtful.
  PYCONV_DEVICE void for_each_result(Points& v, uint32_t concerned, auto visit) const {
    // Later rounds have no registers to spare, so their imaginary parts wait in local memory.
    double waiting[kPoints];
    const int unknown = kFirstRound ? 0 : threadIdx.z;
#pragma unroll
    for (int j = 0; j < kPoints; ++j) Block::slot(j) = v[j].re, waiting[j + unknown] = v[j].im;
    const double shift = bias();
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      const Tile<false> tile(a, pair_index, part);
#pragma unroll
      for (int j = 0; j < kPoints && part == 1; ++j) Block::slot(j) = waiting[j + unknown];
#pragma unroll 1
      for (int first = 0; first < kPoints; first += kAtOnce) {
        if ((concerned >> (part * kPoints + first)) % (1 << kAtOnce) == 0) continue;
        const auto position = [&](int k) { return block.position<0>(first) + block.step(k); };
        int offsets[kAtOnce];
        double results[kAtOnce];
        tile.locate(offsets, position);
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) results[k] = Block::slot(first + k);
        visit(part * kPoints + first, offsets, results,
              [&](int k) { return &doubtful_result(part, position(k)); });
#pragma unroll
        for (double& result : results) result += shift;
        tile.store(offsets, results);
      }
    }
  }

  // Stores the results that stand, and marks the rest.
  PYCONV_DEVICE void judge_first(Points& v) const {
    const Judge judge = review().judge;
    const bool is_spoilt = review().is_spoilt, is_lost = is_spoilt && !can_take_census(a);
    uint32_t doubtful = 0;
    int doubts = 0, grave = 0;
    for_each_result(v, ~0u, [&](int first, auto& offsets, auto& results, auto kept) {
      if (judge.snaps) {
#pragma unroll
        for (double& result : results) result = judge.snapped(result);
      }
      bool has_doubts = is_spoilt;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k)
        has_doubts |= (offsets[k] != kOutside) & !judge.admits(results[k]);
      if (!has_doubts) return;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const bool stands = judge.admits(results[k]);
        if (offsets[k] == kOutside || (stands && !is_spoilt)) continue;
        *kept(k) = is_lost ? NAN : results[k];
        offsets[k] = kOutside, doubtful |= 1u << (first + k);
        doubts += !stands, grave += judge.is_grave(results[k]);
      }
    });
    marks()[threadIdx.x] = {doubtful};
    if (!__any_sync(~0u, doubtful)) return;
    if (leads_warp()) a.memory.batch->has_marks = true;
    if (leads_warp() && is_spoilt) a.memory.batch->is_spoilt = true;
    report(__popc(doubtful), doubts, grave);
  }

  // The same for the results that are still marked, given what this round found for them.
  PYCONV_DEVICE void judge_again(Points& v, Marks own) const {
    const uint32_t concerned = own.doubtful & (round == kFaint ? ~0u : ~own.faint);
    int doubts = 0, grave = 0;
    bool has_blanks = false;
    for_each_result(v, concerned, [&](int first, auto& offsets, auto& results, auto kept) {
      uint32_t inside = 0, stand = 0, faint = 0;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) inside |= (offsets[k] != kOutside) << k;
      const uint32_t open = concerned >> first & inside;
      double earlier[kAtOnce] = {};
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (open >> k & 1) earlier[k] = *kept(k);
      }
      const Review rules = review();
      static_for<kFaint - kOutliers + 1>([&]<int kIndex> {
        constexpr Round kRound = Round(kOutliers + kIndex);
        if ((round == kMinus ? kPlus : round) != kRound) return;
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) {
          const auto verdict =
              rules.template verdict<kRound>(results[k], earlier[k], own.faint >> (first + k) & 1);
          results[k] = verdict.result, stand |= verdict.stands << k, faint |= verdict.is_faint << k;
          has_blanks |= verdict.is_blank & open >> k;
        }
      });
      stand &= open, faint &= open;
      own.doubtful &= ~((stand | (inside ^ ((1 << kAtOnce) - 1))) << first),
          own.faint |= faint << first;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) offsets[k] = stand >> k & 1 ? offsets[k] : kOutside;
      const uint32_t left = open & ~stand & ~faint;
      if (!left) return;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const bool is_left = left >> k & 1;
        if (is_left) *kept(k) = results[k];
        doubts += is_left & isfinite(results[k]) & !rules.judge.admits(results[k]);
        grave += is_left & rules.judge.is_grave(results[k]);
      }
    });
    marks()[threadIdx.x] = own;
    if (round == kCensus) report_census(own.faint, has_blanks);
    report(is_first_look() ? __popc(own.doubtful) : -__popc(concerned & ~own.doubtful), doubts,
           grave);
  }

  PYCONV_DEVICE void report_census(bool has_faint, bool has_blank) const {
    has_faint = __any_sync(~0u, has_faint), has_blank = __any_sync(~0u, has_blank);
    if (has_faint && leads_warp()) pair.has_faint_windows = true;
    if (has_blank && leads_warp()) pair.has_blank_windows = true;
  }

  PYCONV_DEVICE void report(int more_marks, int doubts, int grave_doubts) const {
    report_count(pair.marks, more_marks);
    report_count(pair.rounds[round].doubts, doubts);
    report_count(pair.rounds[round].grave_doubts, grave_doubts);
  }
};

}  // namespace pyconv::cuda::filter::fft
