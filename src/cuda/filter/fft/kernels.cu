// The launches of one batch of pairs. arguments.h and guard.cuh describe them.
#include "core/conv/element.h"
#include "cuda/filter/fft/guard.cuh"
#include "cuda/filter/fft/tile.cuh"
#include "cuda/filter/fft/transform.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::fft {
namespace {

constexpr int kLoadsAtOnce = 8, kTermsAtOnce = 4;

template <class T>
PYCONV_DEVICE T over_warp(T value, auto join) {
#pragma unroll
  for (int half = 16; half > 0; half /= 2) value = join(value, __shfl_xor_sync(~0u, value, half));
  return value;
}

PYCONV_DEVICE bool leads_warp() { return threadIdx.x % 32 == 0; }

// The high word of a magnitude orders it well enough, and NaN counts as the greatest.
class Peak {
 public:
  PYCONV_DEVICE void take(double value) { high_ = max(high_, __double2hiint(value) & INT32_MAX); }

  PYCONV_DEVICE void report(unsigned long long& peak, double scale = 1) const {
    const int high = over_warp(high_, [](int a, int b) { return max(a, b); });
    const unsigned long long bits =
        __double_as_longlong(high ? __hiloint2double(high, ~0) * scale : 0);
    if (leads_warp() && bits > peak) atomicMax(&peak, bits);
  }

 private:
  int high_ = 0;
};

PYCONV_DEVICE void report_bits(uint32_t& all, uint32_t own) {
  own = over_warp(own, std::bit_or());
  if (leads_warp() && (own & ~all)) atomicOr(&all, own);
}

template <class T>
PYCONV_DEVICE void report_count(T& all, int own) {
  own = over_warp(own, std::plus());
  if (leads_warp() && own) atomicAdd(&all, T(own));
}

// Calls visit(pair, the block's number in it) for this block's share of the pairs in the round.
PYCONV_DEVICE void for_each_block(const Arguments& a, auto visit) {
  if (a.round != kValues && !a.memory.batch->wants[a.round]) return;
  const int shift = a.levels - kBlockLevels, pairs = a.is_kernel ? 1 : a.pairs;
#pragma unroll 1
  for (int i = blockIdx.x; i < pairs << shift; i += gridDim.x) {
    if (a.round != kValues && !a.is_kernel && !a.memory.pairs[i >> shift].wants[a.round]) continue;
    visit(i >> shift, i & ((1 << shift) - 1));
    __syncthreads();
  }
}

PYCONV_DEVICE Complex* signal_of(const Arguments& a, int pair, Round round) {
  if (a.is_kernel) return a.memory.spectra[round == kCensus];
  return a.memory.signals[round != kValues] + (int64_t{pair} << a.levels);
}

PYCONV_DEVICE double& doubtful_result(const Arguments& a, int pair, int part, int position) {
  Complex& both = signal_of(a, pair, kValues)[position];
  return part ? both.im : both.re;
}

PYCONV_DEVICE double bias_of(const Arguments& a) {
  return a.bias ? read<double>(a.grid.p.y_type, a.bias, 0) : 0;
}

PYCONV_DEVICE Marks* marks_of(const Arguments& a, int pair, int index) {
  return a.memory.marks + (int64_t{pair} << a.levels) / kPoints + index * kThreads;
}

// ---- The kernel ----

PYCONV_DEVICE Weights merged_over_warp(const Weights& w) {
  return {over_warp(w.sum, std::plus()), over_warp(w.squares, std::plus()),
          over_warp(w.largest, [](uint64_t a, uint64_t b) { return a > b ? a : b; }),
          over_warp(w.kinds, std::bit_or())};
}

PYCONV_DEVICE void merge(Weights& all, const Weights& more) {
  all = {all.sum + more.sum, all.squares + more.squares,
         all.largest > more.largest ? all.largest : more.largest, all.kinds | more.kinds};
}

// Clears the batch's records. For the first batch, it also makes the twiddles and surveys w.
__global__ void __launch_bounds__(kThreads) start(const __grid_constant__ Arguments a) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  for (int i = thread; i < a.pairs; i += threads) a.memory.pairs[i] = {};
  if (thread == 0) *a.memory.batch = {a.first_pair ? a.memory.batch->kernel_peak : 0};
  if (a.first_pair > 0) return;
  for (int i = thread; i < 1 << (a.levels - 2); i += threads)
    a.memory.roots[i] = twiddle_of(i / 4 << i % 4);
  if (blockIdx.x >= kWeightBlocks) return;

  const FilterProblem& p = a.grid.p;
  Weights own{};
  for (int tap = thread; tap < a.taps; tap += kWeightBlocks * kThreads) {
    int64_t offset = 0;
    for (int i = 0, rest = tap; i < kTileRank; ++i)
      offset += a.kernel[i].take(rest) * p.axes[i].w_stride;
    const double w = a.memory.taps[tap] = read<double>(p.w_type, a.data.w, offset);
    merge(own, {fabs(w), w * w, uint64_t{__float_as_uint(w) & INT32_MAX} << 32 | tap, kind_of(w)});
  }
  own = merged_over_warp(own);
  if (leads_warp()) a.memory.shares[thread / 32] = own;
}

PYCONV_DEVICE void load_kernel(const Arguments& a, const Block& block, Points& v) {
  if (a.round == kValues && blockIdx.x == 0 && threadIdx.x < 32) {
    Weights own{};
    for (int i = threadIdx.x; i < kWeightShares; i += 32) merge(own, a.memory.shares[i]);
    own = merged_over_warp(own);
    if (leads_warp()) *a.memory.weights = own;
  }
  // A zero weight spreads a NaN unless it is skipped, but it never fills a window.
  const bool counts_zeros = !a.grid.p.skips_zeros && (a.memory.batch->kinds & kNotFinite);
#pragma unroll 4
  for (int j = 0; j < kPoints; ++j) {
    int rest = block.position<0>(j), tap = 0, step = 1;
    bool is_tap = rest < a.volume;
#pragma unroll
    for (int i = 0; i < kTileRank; step *= a.kernel[i++]) {
      const int digit = a.held[i].take(rest);
      is_tap &= digit < a.kernel[i], tap += digit * step;
    }
    const double w = is_tap ? a.memory.taps[tap] : 0;
    Block::slot(j) = a.round == kCensus ? is_tap && (w != 0 || counts_zeros) : w;
  }
#pragma unroll
  for (int j = 0; j < kPoints; ++j) v[j] = {Block::slot(j), 0};
}

// ---- The transforms ----

// Calls visit(j, value) for the thread's points of one tile.
PYCONV_DEVICE void for_each_input(const Arguments& a, const Block& block, const Tile& tile,
                                  auto visit) {
#pragma unroll 1
  for (int first = 0; first < kPoints; first += kLoadsAtOnce) {
    Cell cells[kLoadsAtOnce];
    double values[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) cells[i] = tile.input(block.position<0>(first + i));
    gather(a.grid.p, a.data.x, cells, values);
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      visit(first + i, tile.has_point(block.position<0>(first + i)) ? values[i] : 0);
    }
  }
}

PYCONV_DEVICE void load_pair(const Arguments& a, const Block& block, int index, Points& v) {
  Pair& pair = a.memory.pairs[index];
  const Census census(a, a.round == kValues ? Pair{} : pair);
  const double limit = a.round == kFaint ? census.least_bright : INFINITY;
  Peak peak;
  uint32_t kinds = 0;
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    for_each_input(a, block, Tile(a, index, part), [&](int j, double x) {
      if (a.round == kCensus) return void(Block::slot(j) = census.class_of(x));
      if (!(fabs(x) < limit)) [[unlikely]]
        kinds |= kind_of(x), x = 0;
      if (rint(x) != x) kinds |= kFraction;
      peak.take(Block::slot(j) = x);
    });
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = {v[j].im, Block::slot(j)};
  }
  peak.report(pair.peaks[a.round].x);
  if (a.round == kValues) report_bits(pair.kinds, kinds);
}

// The levels above the last 12. The first such launch reads x, or the kernel.
__global__ void __launch_bounds__(kThreads, 2)
    forward_columns(const __grid_constant__ Arguments a) {
  for_each_block(a, [&](int pair, int index) {
    const Block block(a, index);
    Complex* const signal = signal_of(a, pair, a.round);
    Points v = {};
    if (a.top_level < a.levels) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = signal[block.position<0>(j)];
    } else if (a.is_kernel) {
      load_kernel(a, block, v);
    } else {
      load_pair(a, block, pair, v);
    }
    block.forward<1>(v);
#pragma unroll
    for (int j = 0; j < kPoints; ++j) signal[block.position<1>(j)] = v[j];
  });
}

// The last 12 levels, the product, and back. A kernel's spectrum stays in the threads' own order.
__global__ void __launch_bounds__(kThreads, 2) multiply_rows(const __grid_constant__ Arguments a) {
  for_each_block(a, [&](int pair, int index) {
    const Block block(a, index);
    const int first = index * kThreads * kPoints + threadIdx.x;
    Complex* const row = signal_of(a, pair, a.round) + first;
    Points v;
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = row[j * kThreads];
    block.forward<2>(v);

    const double scale = ldexp(1.0, -a.levels);
    if (measures_peaks(a.grid.p) && a.round != kCensus) {
      Peak peak;
#pragma unroll
      for (int j = 0; j < kPoints; ++j) peak.take(fabs(v[j].re) + fabs(v[j].im));
      peak.report(
          a.is_kernel ? a.memory.batch->kernel_peak : a.memory.pairs[pair].peaks[a.round].spectrum,
          a.is_kernel ? scale : 1);
    }
    if (a.is_kernel) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = {v[j].re * scale, v[j].im * -scale};
    } else {
      const Complex* const spectrum = a.memory.spectra[a.round == kCensus] + first;
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j] = v[j] * spectrum[j * kThreads];
      block.inverse<2>(v);
    }
#pragma unroll
    for (int j = 0; j < kPoints; ++j) row[j * kThreads] = v[j];
  });
}

// Stores the results that this round settles, and marks the rest.
PYCONV_DEVICE void judge_results(const Arguments& a, const Block& block, int pair_index, int index,
                                 Points& v) {
  Pair& pair = a.memory.pairs[pair_index];
  Marks& stored_marks = marks_of(a, pair_index, index)[threadIdx.x];
  const Marks before = a.round == kValues ? Marks{~0u} : stored_marks;
  Marks marks = {0, before.faint};
  const Judge judge(a, pair, a.round == kFaint ? kFaint : kValues);
  const Census census(a, a.round == kValues ? Pair{} : pair);
  const bool is_spoilt = a.round == kValues && (pair.kinds & kNotFinite);
  const bool awaits_census = is_spoilt && Census::is_wanted(a, pair);
  const double bias = bias_of(a);
  int grave = 0;
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    const Tile tile(a, pair_index, part);
#pragma unroll
    for (int j = 0; j < kPoints; ++j) Block::slot(j) = v[j].re, v[j].re = v[j].im;
#pragma unroll 2
    for (int j = 0; j < kPoints; ++j) {
      const uint32_t bit = 1u << (part * kPoints + j);
      const int position = block.position<0>(j);
      const Cell cell = tile.result(position);
      if (cell.is_outside || !(before.doubtful & bit)) continue;
      double &kept = doubtful_result(a, pair_index, part, position), result = Block::slot(j);
      bool stands = false;
      if (a.round == kValues || (a.round == kFaint && (before.faint & bit))) {
        result = is_spoilt && !awaits_census ? NAN : judge.snapped(result);
        stands = judge.admits(result) && !is_spoilt;
      } else if (a.round == kFaint) {
        result = kept;
      } else if (census.is_empty(result)) {
        result = 0, stands = true;
      } else if (census.is_faint(result)) {
        marks.faint |= bit;
      } else if (census.is_finite(result)) {
        stands = judge.admits(result = kept);
      } else {
        result = spoilt_result(a, pair), stands = result != 0;
        if (!stands) result = NAN;
      }
      if (stands) {
        store(a.grid.p, a.data.y, cell.offset, result + bias);
      } else {
        kept = result, marks.doubtful |= bit, grave += judge.is_grave(result);
      }
    }
  }
  stored_marks = marks;
  if (a.round == kValues) {
    report_count(pair.doubts, __popc(marks.doubtful));
    report_count(pair.grave_doubts, grave);
  } else if (a.round == kCensus && marks.faint) {
    pair.wants[kFaint] = a.memory.batch->wants[kFaint] = true;
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    inverse_columns(const __grid_constant__ Arguments a) {
  for_each_block(a, [&](int pair, int index) {
    const Block block(a, index);
    Complex* const signal = signal_of(a, pair, a.round);
    Points v;
#pragma unroll
    for (int j = 0; j < kPoints; ++j) v[j] = signal[block.position<1>(j)];
    block.inverse<1>(v);
    if (a.top_level < a.levels) {
#pragma unroll
      for (int j = 0; j < kPoints; ++j) signal[block.position<0>(j)] = v[j];
    } else if (a.only_measures) {
      Peak peak;
#pragma unroll
      for (int j = 0; j < kPoints; ++j) peak.take(v[j].re), peak.take(v[j].im);
      peak.report(a.memory.pairs[pair].peaks[a.round].y);
    } else {
      judge_results(a, block, pair, index, v);
    }
  });
}

// ---- Doubts ----

// Decides which pairs get a census, and finds the level of their faint values.
__global__ void __launch_bounds__(kThreads) plan_census(const __grid_constant__ Arguments a) {
  const int shift = a.levels - kBlockLevels, pair_index = blockIdx.x >> shift,
            index = blockIdx.x & ((1 << shift) - 1);
  Pair& pair = a.memory.pairs[pair_index];
  if (!Census::is_wanted(a, pair)) return;
  if (index == 0 && threadIdx.x == 0) {
    pair.wants[kCensus] = a.memory.batch->wants[kCensus] = true;
    atomicOr(&a.memory.batch->kinds, pair.kinds);
  }
  const double limit = kFaintShare * __longlong_as_double(pair.peaks[kValues].x);
  int count = 0, exponents = 0;
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    for_each_input(a, Block(a, index), Tile(a, pair_index, part), [&](int, double x) {
      if (x != 0 && fabs(x) < limit) ++count, exponents += __double2hiint(fabs(x)) >> 20;
    });
  }
  report_count(pair.faint_count, count);
  report_count(pair.faint_exponents, exponents);
}

// A warp sums a window's terms, from the largest tap on. It gives `result` once they reach `need`.
PYCONV_DEVICE double settled(const Arguments& a, const Tile& tile, int position, double result,
                             double need) {
  const Range<int> taps = tile.taps_that_count(position);
  const int largest = int(a.memory.weights->largest), count = taps.size();
  const int start = largest >= taps.begin && largest < taps.end ? largest : taps.begin;
  BlockedSum<double> sum;
  double magnitudes = 0;
#pragma unroll 1
  for (int done = 0; done < count; done += 32 * kTermsAtOnce) {
    Cell cells[kTermsAtOnce];
    double x[kTermsAtOnce], w[kTermsAtOnce];
    bool is_term[kTermsAtOnce];
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      const int step = done + 32 * i + threadIdx.x % 32;
      const int tap = step >= count ? start : start + step - (start + step < taps.end ? 0 : count);
      cells[i] = tile.term(position, tap), w[i] = a.memory.taps[tap],
      is_term[i] = step < count && !(a.skips_padding && cells[i].is_outside);
    }
    gather(a.grid.p, a.data.x, cells, x);
#pragma unroll
    for (int i = 0; i < kTermsAtOnce; ++i) {
      if (!is_term[i] || (w[i] == 0 && a.grid.p.skips_zeros)) continue;
      sum.add(x[i] * w[i]), magnitudes += fabs(x[i] * w[i]);
    }
    if (__any_sync(~0u, sum.total() != sum.total())) break;
    if (isfinite(result) && need < INFINITY && over_warp(magnitudes, std::plus()) >= need)
      return result;
  }
  return over_warp(sum.total(), std::plus());
}

// Neighbouring threads' marks go to different warps, as doubts come in clusters.
__global__ void __launch_bounds__(kThreads, 2) settle(const __grid_constant__ Arguments a) {
  const int shift = a.levels - kBlockLevels, pair_index = blockIdx.x >> shift,
            index = blockIdx.x & ((1 << shift) - 1);
  const Pair& pair = a.memory.pairs[pair_index];
  if (pair.doubts == 0) return;
  const auto thread_of = [](int lane) { return lane * (kThreads / 32) + threadIdx.x / 32; };
  const Marks own = marks_of(a, pair_index, index)[thread_of(threadIdx.x % 32)];
  if (!__any_sync(~0u, own.doubtful)) return;
  const Block block(a, index);
  const double needs[] = {Judge(a, pair, kValues).need, Judge(a, pair, kFaint).need};
#pragma unroll 1
  for (int bit = 0; bit < 2 * kPoints; ++bit) {
    uint32_t lanes = __ballot_sync(~0u, own.doubtful >> bit & 1);
    const uint32_t faint = __ballot_sync(~0u, own.faint >> bit & 1);
    if (!lanes) continue;
    const Tile tile(a, pair_index, bit / kPoints);
#pragma unroll 1
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1,
                position = block.position<0>(bit % kPoints, thread_of(lane));
      const double result =
          settled(a, tile, position, doubtful_result(a, pair_index, bit / kPoints, position),
                  faint >> lane & 1 ? needs[1] : needs[0]);
      if (leads_warp())
        store(a.grid.p, a.data.y, tile.result(position).offset, result + bias_of(a));
    }
  }
}

}  // namespace

void launch_batch(Arguments a, const Context& context) {
  const int64_t blocks = 1 << (a.levels - kBlockLevels),
                resident = 2 * a.grid.p.device.multiprocessors;
  // The levels above the last 12 take one launch, or two.
  const int middle =
      a.levels - kBlockLevels > kMostColumnLevels ? (a.levels + kBlockLevels) / 2 : kBlockLevels;
  const auto transform = [&](void (*kernel)(Arguments), int low_level, int top_level) {
    if (low_level == top_level) return;
    a.low_level = low_level, a.top_level = top_level;
    // A round that may have nothing to do gets only the blocks that start at once.
    const int64_t all = blocks * (a.is_kernel ? 1 : a.pairs);
    launch(kernel, {a.round == kValues ? all : std::min(all, resident), kThreads, kSharedBytes},
           context, a);
  };
  const auto run = [&](Round round, bool is_kernel) {
    a.round = round, a.is_kernel = is_kernel;
    transform(forward_columns, middle, a.levels);
    transform(forward_columns, kBlockLevels, middle);
    transform(multiply_rows, 0, kBlockLevels);
    if (is_kernel) return;
    transform(inverse_columns, kBlockLevels, middle);
    a.only_measures = measures_peaks(a.grid.p) && round != kCensus;
    if (a.only_measures) transform(inverse_columns, middle, a.levels);
    a.only_measures = false;
    transform(inverse_columns, middle, a.levels);
  };

  launch(start, {std::max<int64_t>(a.first_pair ? 1 : blocks, kWeightBlocks), kThreads}, context,
         a);
  if (a.first_pair == 0) run(kValues, true);
  run(kValues, false);
  launch(plan_census, {blocks * a.pairs, kThreads}, context, a);
  run(kCensus, true), run(kCensus, false), run(kFaint, false);
  launch(settle, {blocks * a.pairs, kThreads}, context, a);
}

}  // namespace pyconv::cuda::filter::fft
