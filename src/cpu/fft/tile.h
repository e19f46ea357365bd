// One tile, from its input to results that keep the bound of their own windows.
//
// A transform's error follows the whole tile, and the bound follows S, the sum of |x||w| over one
// window. So each step below leaves less for the next, which is slower:
//
//   1. A few values that stand far above the rest are set aside, and their terms added at the end.
//      NaN, and infinities that are not few, are transformed as zeros. If the rest fall in two
//      bands of magnitude that are far apart, as with a fill value, each is a tile of its own.
//   2. The transforms give the results, and an estimate of their error (products.cpp).
//   3. A result stands if a lower bound of its S allows that error. The result itself is one, and
//      so is a sum over the largest taps. Whole numbers are rounded to their exact values.
//   4. If one does not, a byte mask finds what kinds of value each window holds. That settles the
//      empty windows, and those with NaN or infinity (guard.cpp). If those may meet weights of
//      either sign, or zeros, two more transforms count their terms.
//   5. If many are left, the tile is transformed again with about 20 or 29 more bits.
//      A tile whose values are very uneven starts so.
//   6. The rest are summed directly (sums.cpp).
//
// Every decision depends on the tile's data alone, and not on the threads.
#pragma once

#include <optional>

#include "core/elementwise/math.h"
#include "cpu/fft/kernel.h"

namespace pyconv::cpu::PYCONV_ISA::fft {

template <class W>
struct TileMemory {
  static constexpr int64_t kMostOutliers = 4096;
  struct Outlier {
    int64_t place;
    W value;
  };

  TileMemory(const Problem& p, const Tiling& t, Arena& arena) {
    // The product of a lone kernel overwrites the tile's spectrum.
    const bool is_lone = p.channels * p.filters == 1;
    const int64_t all = p.channels * t.pitch;
    x = arena.take<W>(all + t.overrun);
    narrow = {arena.take<W>(all)};
    y = is_lone ? narrow.data : arena.take<W>(t.pitch);
    doubts = arena.take<bool>(t.length / kLanes<W>);
    outliers = arena.take<Outlier>(std::min(kMostOutliers, all));
    kinds = arena.take<uint8_t>(t.pitch + t.overrun + kVectorBytes);
    kinds_in_runs = arena.take<uint8_t>(is_lone ? t.pitch + kVectorBytes : 0);
    lower_band = arena.take<W>(p.filters == 1 ? all + t.overrun : 0);
    high = {arena.take<double>(all)};
    low = {arena.take<double>(sizeof(W) == 8 ? all : 0)};
    wide_y = is_lone ? high.data : arena.take<double>(2 * t.pitch);
  }

  W *x, *y, *lower_band;
  bool* doubts;  // for each vector of y, whether it must be summed directly
  Outlier* outliers;
  uint8_t *kinds, *kinds_in_runs;
  Spectra<W> narrow;
  Spectra<double> high, low;  // as in Kernel
  double* wide_y;  // 2 * pitch of W may follow, as a lone kernel's `low` follows its `high`
};

template <class W>
class Tile : TileMemory<W> {
 public:
  // Makes and stores the `index`-th tile of an image, for all of a group's kernels.
  static void make(const Problem&, const Tiling&, const Operands&, Tables<W>&,
                   std::span<Kernel<W>* const>, int64_t group, int64_t image, int64_t index,
                   std::byte* memory);

 private:
  using Memory = TileMemory<W>;
  using Memory::doubts, Memory::outliers, Memory::kinds, Memory::kinds_in_runs;
  using Memory::x, Memory::y, Memory::narrow, Memory::high, Memory::low, Memory::wide_y;
  static constexpr int kWidth = kLanes<W>;
  // In nanoseconds, for a vector of terms.
  static constexpr double kTermCost = 0.6;

  // tile.cpp
  Tile(const Memory&, const Problem&, const Tiling&, Tables<W>&, const Sizes& outputs);
  W survey(const Kernel<W>& first, bool may_split);
  void make_in_bands(Kernel<W>&, W threshold);
  void make_results(Kernel<W>&);
  double widening_cost() const;

  // products.cpp. They fill y, and return an estimate of its largest error, or infinity.
  double narrow_product(const Kernel<W>&);
  double wide_product(Kernel<W>&);
  // About the least that the first can return.
  double least_error(const Kernel<W>&) const;
  // For each result, how many of its terms are not finite; and after a pitch, how many more of
  // those are +inf than -inf. Null if the counts would not be exact.
  const W* count_terms(Kernel<W>&);

  // guard.cpp
  enum class Verdict { kSound, kDoubtful, kTooCostly };
  bool cancels(const Kernel<W>& w) const {
    return has_negative_ || (w.has_positive && w.has_negative);
  }
  bool is_too_uneven(const Kernel<W>&) const;
  Verdict judge(Kernel<W>&, double error, double budget);
  Verdict check(const Kernel<W>&, double error, double budget);
  void find_kinds(const Kernel<W>&);
  void find_signs(Kernel<W>&);

  // sums.cpp
  bool set_aside(W threshold);
  void add_outliers(const Kernel<W>&);
  void sum_directly(const Kernel<W>&, bool all);

  // Calls visit(offset, how many results the row has from there) for those of y's vectors that hold
  // results, from the begin-th to the end-th, while it returns true.
  template <class Visit>
  PYCONV_INLINE void for_each_vector(int64_t begin, int64_t end, Visit visit) const {
    const int last = p_.rank - 1;
    const int64_t width = outputs_[last], per_row = ceil_div(width, kWidth);
    Sizes at;
    int64_t row = 0;
    for (int64_t axis = last - 1, rest = begin / per_row; axis >= 0; rest /= outputs_[axis--]) {
      row += (at[axis] = rest % outputs_[axis]) * t_.stride[axis];
    }
    for (int64_t i = begin % per_row * kWidth; begin < end; i = 0) {
      for (; i < width && begin < end; i += kWidth, ++begin) {
        if (!visit(row + i, width - i)) return;
      }
      for (int axis = last - 1; axis >= 0; at[axis--] = 0) {
        row += t_.stride[axis];
        if (++at[axis] < outputs_[axis]) break;
        row -= outputs_[axis] * t_.stride[axis];
      }
    }
  }

  const Problem& p_;
  const Tiling& t_;
  Tables<W>& tables_;
  const Team team_;
  const Sizes outputs_;
  int64_t vectors_ = 1;  // that hold them

  W largest_ = 0;  // finite magnitude in x
  W faint_ = 0;    // what a quarter of the magnitudes that are not zero lie below, by a sample
  bool is_finite_ = true;
  bool has_negative_ = false, has_zero_ = false,
       has_blank_ = false;  // by the sample; a blank window
  int64_t outlier_count_ = 0;
  const W* upper_ = nullptr;  // if it is a lower band, the results of the upper
  // What is worked out when a kernel first needs it.
  bool has_narrow_ = false, has_wide_ = false, has_kinds_ = false;
  bool has_signs_ = false;  // the infinite kinds are those of the terms, and not of x
  std::optional<bool> has_fractions_;
};

// The transforms take NaN and infinity as zeros.
template <class W, class V>
PYCONV_INLINE V finite_part(V value) {
  return math::absolute(value) <= std::numeric_limits<W>::max() ? value : V{};
}

}  // namespace pyconv::cpu::PYCONV_ISA::fft
