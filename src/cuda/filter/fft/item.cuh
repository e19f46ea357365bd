// One block's share of a step of a round: 4,096 points of one pair, or of the kernel.
#pragma once

#include "cuda/filter/fft/guard.cuh"
#include "cuda/filter/fft/reports.cuh"
#include "cuda/filter/fft/tile.cuh"
#include "cuda/filter/fft/transform.cuh"

namespace pyconv::cuda::filter::fft {

// The first round has code of its own, as it takes nearly all the time on plain data.
template <bool kFirstRound>
class Item {
 public:
  PYCONV_DEVICE Item(const Arguments& a, const Step& step, int number)
      : a(a),
        step(step),
        round(kFirstRound ? kValues : step.round),
        pair_index(number >> (a.levels - kBlockLevels)),
        index(number & (a.blocks_to_a_pair() - 1)),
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
      if (!step.is_kernel) peak.report(pair.peaks[round].spectrum);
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
    Complex* const points = signal();
    Points v;
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = points[block.position<1>(j)];
    block.inverse<1>(v);
    if (step.top_level < a.levels) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) points[block.position<0>(j)] = v[j];
    } else if (step.kind == Step::kMeasure) {
      Peak peak;
#pragma unroll
      for (int j = 0; j < kPoints; ++j) peak.take(v[j].re), peak.take(v[j].im);
      peak.report(pair.peaks[round].y);
    } else if constexpr (kFirstRound) {
      judge_first(v);
    } else {
      judge_again(v);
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

  PYCONV_DEVICE Marks* marks() const {
    return a.memory.marks + (int64_t{pair_index} << a.levels) / kPoints + index * kThreads;
  }
  PYCONV_DEVICE double& doubtful_result(int part, int position) const {
    Complex& both = a.memory.signals[0][(int64_t{pair_index} << a.levels) + position];
    return part ? both.im : both.re;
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
  static constexpr int kAtOnce = kFirstRound ? 8 : 4;  // what the registers allow

  PYCONV_DEVICE Complex* signal() const {
    if (step.is_kernel) return a.memory.spectra[!kFirstRound];
    return a.memory.signals[!kFirstRound] + (int64_t{pair_index} << a.levels);
  }

  PYCONV_DEVICE void load_kernel(Points& v) const {
    if (kFirstRound && index == 0 && threadIdx.x < 32) {
      Weights own{};
      for (int i = threadIdx.x; i < kWeightShares; i += 32) merge(own, a.memory.shares[i]);
      report_weights(*a.memory.weights, own);
    }
    const Parts parts(a, pair, round);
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
                                     : parts.of_w(a.memory.taps[tap]);
    }
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = {Block::slot(j), 0};
  }

  PYCONV_DEVICE void load_pair(Points& v) const {
    const Parts parts(a, pair, round);
    Peak peak;
    const bool has_whole_w = !(a.memory.weights->kinds & kFraction);
    uint32_t kinds = 0, high_words = 0;
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      for_each_input(part, [&](int first, auto& values) {
        const auto for_each = [&](auto visit) {
#pragma unroll
          for (int k = 0; k < kAtOnce; ++k) visit(values[k], first + k);
        };
        bool are_finite = true;
        for_each([&](double& x, int) {
          if (!kFirstRound) x = parts.of_x(x);
          are_finite &= isfinite(x);
        });
        if (kFirstRound && !are_finite) {
          for_each([&](double& x, int) {
            if (!isfinite(x))
              kinds |= x != x ? kNaN : x > 0 ? kPlusInfinity : kMinusInfinity, x = 0;
          });
        }
        if (kFirstRound && has_whole_w)
          for_each([&](double x, int) { kinds |= rint(x) != x ? kFraction : 0; });
        for_each([&](double x, int j) {
          high_words |= __double2hiint(x), peak.take(x), Block::slot(j) = x;
        });
      });
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = {v[j].im, Block::slot(j)};
    }
    peak.report(pair.peaks[round].x);
    if (kFirstRound) report_bits(pair.kinds, kinds | (high_words >> 31) * kNegative);
  }

  // Calls visit(marks' shift, cells, results, kept) for some results at a time, and stores those
  // whose cells it leaves inside. kept(k) is where the k-th waits while it is doubtful.
  PYCONV_DEVICE void for_each_result(Points& v, uint32_t concerned, auto visit) const {
    const double shift = bias();
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      const Tile<false> tile(a, pair_index, part);
#pragma unroll
      for (int j = 0; j < kPoints; ++j) Block::slot(j) = v[j].re, v[j].re = v[j].im;
#pragma unroll 1
      for (int first = 0; first < kPoints; first += kAtOnce) {
        if ((concerned >> (part * kPoints + first)) % (1 << kAtOnce) == 0) continue;
        const auto position = [&](int k) { return block.position<0>(first) + block.step(k); };
        Cell cells[kAtOnce];
        double results[kAtOnce];
        tile.locate(cells, position);
#pragma unroll
        for (int k = 0; k < kAtOnce; ++k) results[k] = Block::slot(first + k);
        visit(part * kPoints + first, cells, results,
              [&](int k) { return &doubtful_result(part, position(k)); });
#pragma unroll
        for (double& result : results) result += shift;
        scatter(a.grid.p, a.data.y, cells, results);
      }
    }
  }

  // Stores the results that stand, and marks the rest.
  PYCONV_DEVICE void judge_first(Points& v) const {
    const Judge judge(a, pair, kValues);
    const bool is_spoilt = pair.kinds & kNotFinite;
    const bool is_lost = is_spoilt && !is_wanted(a, pair, kCensus);
    uint32_t doubtful = 0;
    int grave = 0;
    for_each_result(v, ~0u, [&](int first, auto& cells, auto& results, auto kept) {
      if (judge.snaps) {
#pragma unroll
        for (double& result : results) result = judge.snapped(result);
      }
      bool has_doubts = is_spoilt;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k)
        has_doubts |= !cells[k].is_outside & !judge.admits(results[k]);
      if (!has_doubts) return;
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (cells[k].is_outside || (!is_spoilt && judge.admits(results[k]))) continue;
        *kept(k) = is_lost ? NAN : results[k];
        cells[k].is_outside = true, doubtful |= 1u << (first + k),
        grave += judge.is_grave(results[k]);
      }
    });
    marks()[threadIdx.x] = {doubtful};
    if (!__any_sync(~0u, doubtful)) return;
    if (leads_warp()) pair.has_marks = a.memory.batch->has_marks = true;
    report_count(pair.doubts, __popc(doubtful));
    report_count(pair.grave_doubts, grave);
  }

  // The same for the results that are still marked, given what this round found for them.
  PYCONV_DEVICE void judge_again(Points& v) const {
    Marks own = marks()[threadIdx.x];
    const uint32_t concerned = own.doubtful & (round == kFaint ? own.faint : ~own.faint);
    const Review review(a, pair, round);
    int doubts = 0;
    for_each_result(v, concerned, [&](int first, auto& cells, auto& results, auto kept) {
      double earlier[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        cells[k].is_outside = !(concerned >> (first + k) & 1);
        if (!cells[k].is_outside) earlier[k] = *kept(k);
      }
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        if (cells[k].is_outside) continue;
        const auto [result, stands, is_faint] = review(results[k], earlier[k]);
        results[k] = result, cells[k].is_outside = !stands;
        own.doubtful ^= uint32_t{stands} << (first + k),
            own.faint |= uint32_t{is_faint} << (first + k);
        if (!stands && !is_faint) *kept(k) = result, doubts += isfinite(result);
      }
    });
    marks()[threadIdx.x] = own;
    if (round == kCensus || round == kMagnitudes) report_count(pair.doubts, doubts);
    if (round == kCensus && own.faint) pair.wants[kFaint] = a.memory.batch->wants[kFaint] = true;
  }
};

}  // namespace pyconv::cuda::filter::fft
