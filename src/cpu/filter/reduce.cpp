#include "cpu/filter/reduce.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "cpu/masks.h"
#include "cpu/shuffle.h"

#define PYCONV_UNROLLED _Pragma("GCC unroll 16")

namespace pyconv::cpu::PYCONV_ISA::filter {
namespace {

using enum FilterOp;

// The rows and vectors of a block of results that stays in registers.
constexpr int kRows = 4, kVectors = kVectorRegisters / 8, kLineVectors = 8;

template <FilterOp kOp, class W>
PYCONV_INLINE Vector<W> identity() {
  using Limits = std::numeric_limits<W>;
  constexpr W kLowest = Limits::has_infinity ? -Limits::infinity() : Limits::min();
  constexpr W kHighest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  return W(kOp == kMax ? kLowest : kOp == kMin ? kHighest : 0) - Vector<W>{};
}

// A NaN on either side wins.
template <FilterOp kOp, class V>
PYCONV_INLINE V extreme(V a, V b) {
  constexpr bool kIsMax = kOp == kMax;
#ifdef __AVX512F__
  // These instructions keep a NaN in their last operand.
  if constexpr (std::is_same_v<V, Vector<float>>) {
    const auto is_number = _mm512_cmp_ps_mask(b, b, _CMP_ORD_Q);
    return kIsMax ? _mm512_mask_max_ps(b, is_number, b, a) : _mm512_mask_min_ps(b, is_number, b, a);
  } else if constexpr (std::is_same_v<V, Vector<double>>) {
    const auto is_number = _mm512_cmp_pd_mask(b, b, _CMP_ORD_Q);
    return kIsMax ? _mm512_mask_max_pd(b, is_number, b, a) : _mm512_mask_min_pd(b, is_number, b, a);
  }
#endif
  const auto is_nan = b != b;  // all ones, which is a NaN too
  return V(decltype(is_nan)(kIsMax ? (b > a ? b : a) : (b < a ? b : a)) | is_nan);
}

template <FilterOp kOp, class W>
PYCONV_INLINE Vector<W> fold(Vector<W> so_far, Vector<W> x, W weight) {
  if constexpr (kOp == kMax || kOp == kMin) return extreme<kOp>(so_far, x);
  return std::is_integral_v<W> ? so_far + x : so_far + x * weight;
}

// A mean of floats weighs its terms by this power of two, so that their sum cannot overflow.
template <class W>
W mean_weight(int64_t size) {
  return std::is_integral_v<W> ? 1 : 1.0 / std::bit_ceil(uint64_t(size));
}

// Turns a mean's sum into its result, and leaves any other as it is.
template <FilterOp kOp, class W>
struct Quotient {
  explicit Quotient(int64_t size) : divisor(mean_weight<W>(size) * size) {}
  PYCONV_INLINE Vector<W> operator()(Vector<W> sum) const {
    return kOp == kMean && divisor != 1 ? sum / divisor : sum;
  }
  W divisor;
};

// Integers are multiplied by a reciprocal. If it is rounded up, or down with the sum raised by one,
// whichever is nearer, the quotient of any sum is exact (Robison).
template <std::integral W>
struct Quotient<kMean, W> {
  using Product = std::conditional_t<sizeof(W) == 2, uint32_t, uint64_t>;
  static constexpr int kBits = 8 * sizeof(W);

  explicit Quotient(int64_t size) : shift(std::bit_width(uint64_t(size)) - 1) {
    const Product one = Product{1} << (kBits + shift), below = (one - 1) / Product(size);
    raise = one - below * size <= Product{1} << shift;
    reciprocal = below + !raise, inverse = 1.0f / size;
  }
  PYCONV_INLINE Vector<W> operator()(Vector<W> sum) const {
    if (shift == 0) return sum;
    if constexpr (sizeof(W) == 4) {
      // With under 32 terms, a float errs by less than half a step between two quotients.
      if (shift < 5) {
        const auto floats = __builtin_convertvector(Mask<float>(sum), Vector<float>);
        return Vector<W>(__builtin_convertvector(floats * inverse + inverse / 2, Mask<float>));
      }
    }
    W lanes[kLanes<W>];
    store(lanes, sum + raise);
#pragma GCC unroll 1  // so that it becomes one instruction
    for (W& lane : lanes) lane = Product{lane} * reciprocal >> kBits;
    return load(lanes) >> shift;
  }
  W shift, raise, reciprocal;
  float inverse;
};

// Calls body.operator()<vectors>(first element) on strips that cover a row.
template <class W, int kWidest, class Body>
PYCONV_INLINE void for_each_strip(int64_t length, Body body) {
  int64_t i = 0;
  for (; i + (kWidest - 1) * kLanes<W> < length; i += kWidest * kLanes<W>) {
    body.template operator()<kWidest>(i);
  }
  if (kWidest > 4 && i + 3 * kLanes<W> < length) {
    body.template operator()<4>(std::exchange(i, i + 4 * kLanes<W>));
  }
  for (; i < length; i += kLanes<W>) body.template operator()<1>(i);
}

// Gives one row of inputs to the rows of results from `first` to `last`, whose taps there are w[0],
// w[-1] and so on. So each vector that is loaded serves every row whose window holds it.
template <FilterOp kOp, int kR, int kV, class W>
PYCONV_INLINE void feed(Vector<W> (&results)[kR][kV], int first, int last, const W* x, const W* w) {
  Vector<W> values[kV];
  PYCONV_UNROLLED for (int v = 0; v < kV; ++v) {
    values[v] = load(x + v * kLanes<W>);
#ifdef __AVX2__
    if (kR > 1) asm("" : "+v"(values[v]));  // or the compiler loads it again for each row
#endif
  }
  PYCONV_UNROLLED for (int r = first; r <= last; ++r) {
    const W weight = w[-r];
    PYCONV_UNROLLED for (int v = 0; v < kV; ++v) {
      results[r][v] = fold<kOp>(results[r][v], values[v], weight);
    }
  }
}

// For taps of height 1. A load that straddles two cache lines is slower than a shuffle, and with
// vectors of 64 bytes every unaligned load does. So neighbouring taps share aligned loads.
template <FilterOp kOp, int kV, class W>
PYCONV_INLINE void feed_shuffled(Vector<W> (&results)[kV], const W* source, const Taps<W>& taps) {
  const auto lanes = lane_numbers<W>();
  for (int64_t column = 0; column < taps.count;) {
    const int32_t start = taps.columns[column] & -kLanes<W>;
    Vector<W> x[kV + 1];
    PYCONV_UNROLLED for (int v = 0; v <= kV; ++v) x[v] = load(source + start + v * kLanes<W>);
    do {
      const auto picks = lanes + (taps.columns[column] - start);
      PYCONV_UNROLLED for (int v = 0; v < kV; ++v) {
        const Vector<W> shifted = __builtin_shuffle(x[v], x[v + 1], picks);
        results[v] = fold<kOp>(results[v], shifted, taps.weights[column]);
      }
    } while (++column < taps.count && (taps.columns[column] & -kLanes<W>) == start);
  }
}

// kR rows of kV vectors. The columns of taps must be at least kR - 1 high, or if kIsFlat, 1.
template <FilterOp kOp, int kR, int kV, bool kIsFlat, bool kShuffles = false, class W>
PYCONV_INLINE void make_block(W* target, const W* source, const Taps<W>& taps,
                              Quotient<kOp, W> quotient) {
  const int64_t height = kIsFlat ? 1 : taps.height, pitch = taps.pitch;
  Vector<W> results[kR][kV];
  PYCONV_UNROLLED for (int i = 0; i < kR * kV; ++i) results[i / kV][i % kV] = identity<kOp, W>();
  if constexpr (kShuffles) feed_shuffled<kOp>(results[0], source, taps);
  for (int64_t column = 0; !kShuffles && column < taps.count; ++column) {
    const W *x = source + taps.columns[column], *w = taps.weights + column * height;
    PYCONV_UNROLLED for (int r = 0; r < kR - 1; ++r, x += pitch) feed<kOp>(results, 0, r, x, w++);
    for (int64_t i = kR - 1; i < height; ++i, x += pitch) feed<kOp>(results, 0, kR - 1, x, w++);
    PYCONV_UNROLLED for (int r = 1; r < kR; ++r, x += pitch) feed<kOp>(results, r, kR - 1, x, w++);
  }
  PYCONV_UNROLLED for (int i = 0; i < kR * kV; ++i) {
    store(target + i / kV * pitch + i % kV * kLanes<W>, quotient(results[i / kV][i % kV]));
  }
}

// Each lane becomes the fold of those up to it, or if kIsBackward, of those from it on.
template <FilterOp kOp, class W, bool kIsBackward, int kDistance = 1>
PYCONV_INLINE Vector<W> scan_lanes(Vector<W> v) {
  if constexpr (kDistance < kLanes<W>) {
    const Vector<W> none = identity<kOp, W>();
    const Vector<W> moved = kIsBackward
                                ? shuffle(v, none, [](int i) { return i + kDistance; })
                                : shuffle(none, v, [](int i) { return i + kLanes<W> - kDistance; });
    return scan_lanes<kOp, W, kIsBackward, 2 * kDistance>(fold<kOp>(v, moved, W(1)));
  }
  return v;
}

// The running fold along a row, a vector at a time. It calls emit(offset, the folds there).
template <FilterOp kOp, class W, bool kIsBackward, class Emit>
struct Scan {
  static constexpr int64_t kStep = kIsBackward ? -kLanes<W> : kLanes<W>, kRun = 64;

  // Goes on from `before`, and returns the fold of just these vectors in every lane.
  PYCONV_INLINE Vector<W> over(int64_t at, int64_t vectors,
                               Vector<W> before = identity<kOp, W>()) const {
    if (vectors > kRun) return in_halves(at, vectors, before);
    const auto [x, weight, emit] = *this;  // which no store can then change
    Vector<W> total = identity<kOp, W>();
    for (; vectors > 0; --vectors, at += kStep) {
      const Vector<W> own =
          scan_lanes<kOp, W, kIsBackward>(kOp == kMean ? load(x + at) * weight : load(x + at));
      const Vector<W> last = shuffle(own, own, [](int) { return kIsBackward ? 0 : kLanes<W> - 1; });
      emit(at, fold<kOp>(before, own, W(1)));
      before = fold<kOp>(before, last, W(1)), total = fold<kOp>(total, last, W(1));
    }
    return total;
  }

  // So that a long sum rounds little.
  [[gnu::noinline]] Vector<W> in_halves(int64_t at, int64_t vectors, Vector<W> before) const {
    const int64_t half = vectors / 2;
    const Vector<W> first = over(at, half, before);
    return fold<kOp>(first, over(at + half * kStep, vectors - half, fold<kOp>(before, first, W(1))),
                     W(1));
  }

  const W* x;
  W weight;
  Emit emit;
};

// A window is a suffix of one group of size - 1 elements, and a prefix of the next. Each scan runs
// on into a group whose turn comes later.
template <FilterOp kOp, class W>
void box_by_scans(W* row, int64_t length, int64_t size, W* suffixes) {
  const int64_t group = size - 1;
  const W weight = mean_weight<W>(size);
  const auto keep = [=](int64_t at, Vector<W> suffix) { store(suffixes + at, suffix); };
  const auto finish = [=, quotient = Quotient<kOp, W>(size)](int64_t at, Vector<W> prefix) {
    store(row + at, quotient(fold<kOp>(load(suffixes + at), prefix, W(1))));
  };
  const Scan<kOp, W, true, decltype(keep)> backward{row, weight, keep};
  const Scan<kOp, W, false, decltype(finish)> forward{row + group, weight, finish};
  for (int64_t end = round_up(length, group); end > 0; end -= group) {
    backward.over(end - kLanes<W>, ceil_div(group, kLanes<W>));
  }
  for (int64_t first = 0; first < length; first += group) {
    forward.over(first, ceil_div(std::min(group, length - first), kLanes<W>));
  }
}

}  // namespace

template <class W, FilterOp kOp>
[[gnu::flatten, gnu::noipa]] void Reduce<W, kOp>::taps(W* target, const W* source, int64_t rows,
                                                       int64_t length, const Taps<W>& given) {
  const Taps<W> taps = given;  // which no store can then change
  const int64_t pitch = taps.pitch;
  const Quotient<kOp, W> quotient(taps.mean_of);
  if constexpr (kOp == kCorrelate) {
    if (taps.height > 1) {
      // A strip's rows stay in the first-level cache from one block to the next.
      return for_each_strip<W, kVectors>(length, [=]<int kV>(int64_t i) {
        int64_t row = 0;
        for (; taps.height >= kRows - 1 && row + kRows <= rows; row += kRows, i += kRows * pitch) {
          make_block<kOp, kRows, kV, false>(target + i, source + i, taps, quotient);
        }
        for (; row < rows; ++row, i += pitch)
          make_block<kOp, 1, kV, false>(target + i, source + i, taps, quotient);
      });
    }
  }
  constexpr bool kCanShuffle = kVectorBytes == 64 && sizeof(W) >= 4;
  const bool shuffles = kCanShuffle && std::any_of(taps.columns, taps.columns + taps.count,
                                                   [](int32_t at) { return at % kLanes<W>; });
  for (int64_t row = 0; row < rows; ++row, target += pitch, source += pitch) {
    for_each_strip<W, kLineVectors>(length, [=]<int kV>(int64_t i) {
      if (shuffles)
        return make_block<kOp, 1, kV, true, kCanShuffle>(target + i, source + i, taps, quotient);
      make_block<kOp, 1, kV, true>(target + i, source + i, taps, quotient);
    });
  }
}

template <class W, FilterOp kOp>
[[gnu::flatten]] void Reduce<W, kOp>::box_down(W* tile, int64_t rows, int64_t length, int64_t size,
                                               int64_t pitch) {
  const W weight = mean_weight<W>(size);
  if (size <= kShortBox / 2) {
    const int32_t step = pitch, columns[] = {0, step, 2 * step, 3 * step};
    const W weights[] = {weight, weight, weight, weight};
    return taps(tile, tile, rows, length, {columns, weights, size, 1, pitch, size});
  }
  const Quotient<kOp, W> quotient(size);
  for_each_strip<W, 4>(length, [=]<int kV>(int64_t i) {
    // A window is a suffix of one group of `size` rows, and a prefix of the next.
    for (int64_t first = 0; first < rows; first += size) {
      W* const group = tile + i + first * pitch;
      Vector<W> suffix[kV], prefix[kV];
      PYCONV_UNROLLED for (int v = 0; v < kV; ++v) suffix[v] = prefix[v] = identity<kOp, W>();
      for (int64_t row = size - 1; row >= 0; --row) {
        PYCONV_UNROLLED for (int v = 0; v < kV; ++v) {
          W* const at = group + row * pitch + v * kLanes<W>;
          store(at, suffix[v] = fold<kOp>(suffix[v], load(at), weight));
        }
      }
      for (int64_t row = 0; row < std::min(size, rows - first); ++row) {
        PYCONV_UNROLLED for (int v = 0; v < kV; ++v) {
          W* const at = group + row * pitch + v * kLanes<W>;
          if (row) prefix[v] = fold<kOp>(prefix[v], load(at + (size - 1) * pitch), weight);
          store(at, quotient(fold<kOp>(load(at), prefix[v], W(1))));
        }
      }
    }
  });
}

template <class W, FilterOp kOp>
[[gnu::flatten]] void Reduce<W, kOp>::box_step(W* trailing, const W* leading, W* totals,
                                               int64_t oldest, const Blocks& given, int64_t length,
                                               int64_t pitch) {
  const Blocks blocks = given;
  const W weight = mean_weight<W>(blocks.window);
  const Quotient<kOp, W> quotient(blocks.window);
  for_each_strip<W, 4>(length, [=]<int kV>(int64_t i) {
    Vector<W> sum[kV];
    const auto restart = [&] { std::fill_n(sum, kV, identity<kOp, W>()); };
    const auto add = [&](const W* row, W by) {
      PYCONV_UNROLLED for (int v = 0; v < kV; ++v) sum[v] =
          fold<kOp>(sum[v], load(row + i + v * kLanes<W>), by);
    };
    const auto keep = [&](W* row) {
      PYCONV_UNROLLED for (int v = 0; v < kV; ++v) store(row + i + v * kLanes<W>, sum[v]);
    };
    if (trailing) {
      restart();
      for (int64_t t = 0; t < blocks.totals(); ++t) add(totals + t * pitch, 1);
      for (int64_t row = blocks.trailing() - 1; row >= 0; --row) {
        add(trailing + row * pitch, weight), keep(trailing + row * pitch);
      }
    }
    restart();
    for (int64_t row = 0; row < blocks.rows; ++row) {
      PYCONV_UNROLLED for (int v = 0; trailing && v < kV; ++v) {
        W* const at = trailing + row * pitch + i + v * kLanes<W>;
        store(at, quotient(fold<kOp>(load(at), sum[v], W(1))));
      }
      add(leading + row * pitch, weight);
    }
    keep(totals + oldest * pitch);
  });
}

template <class W, FilterOp kOp>
void Reduce<W, kOp>::box_along(W* row, int64_t length, int64_t size, int64_t step, W* spare) {
  // Scans make more comparisons than rounds do, and each of floats takes two instructions.
  constexpr int64_t kLongBox = (kOp != kMean && std::is_floating_point_v<W> ? 24 : 3) * kLanes<W>;
  if (step == 1 && size > std::max(kLongBox, 2 * kShortBox))
    return box_by_scans<kOp>(row, length, size, spare);
  int32_t columns[kShortBox + 1];
  W weights[kShortBox + 1];
  int64_t count = 0;
  const auto add = [&](int64_t offset, W weight) {
    columns[count] = offset, weights[count++] = weight;
  };
  const auto reduce = [&](W* target, int64_t results, int64_t mean_of = 1) {
    taps(target, row, 1, results,
         {.columns = columns,
          .weights = weights,
          .count = std::exchange(count, 0),
          .mean_of = mean_of});
  };
  int64_t box = 1;  // the taps that each element of the row now stands for
  if constexpr (kOp == kMean) {
    W weight = mean_weight<W>(size);
    bool has_rest = false;  // `spare` holds the ends of the windows that no longer box covers
    for (; size / box > kShortBox; box *= 4, weight = 1) {
      const int64_t whole = size - size % (4 * box);
      for (int64_t t = whole; t + box <= size; t += box) add(t * step, weight);
      if (count && std::exchange(has_rest, true)) add(spare - row, 1);
      if (count) reduce(spare, length);
      for (int64_t t = 0; t < 4; ++t) add(t * box * step, weight);
      reduce(row, length + (whole - 4 * box) * step);
    }
    for (int64_t t = 0; t + box <= size; t += box) add(t * step, weight);
    if (has_rest) add(spare - row, 1);
  } else {
    for (; size > kShortBox * box; box *= 4) {
      for (int64_t t = 0; t < 4; ++t) add(t * box * step, 1);
      reduce(row, length + (size - 4 * box) * step);
    }
    // The last box may overlap the one before.
    for (int64_t t = 0; t < size; t += box) add(std::min(t, size - box) * step, 1);
  }
  reduce(row, length, size);
}

#define PYCONV_INSTANTIATE(W)      \
  template struct Reduce<W, kMax>; \
  template struct Reduce<W, kMin>;
PYCONV_INSTANTIATE(float)
PYCONV_INSTANTIATE(double)
PYCONV_INSTANTIATE(uint8_t)
PYCONV_INSTANTIATE(uint16_t)
PYCONV_INSTANTIATE(int16_t)
template struct Reduce<float, kMean>;
template struct Reduce<double, kMean>;
template struct Reduce<uint16_t, kMean>;
template struct Reduce<uint32_t, kMean>;
template void Reduce<float, kCorrelate>::taps(float*, const float*, int64_t, int64_t,
                                              const Taps<float>&);
template void Reduce<double, kCorrelate>::taps(double*, const double*, int64_t, int64_t,
                                               const Taps<double>&);

}  // namespace pyconv::cpu::PYCONV_ISA::filter
