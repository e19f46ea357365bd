// The terms that a tile adds up directly: those of its outliers, and of its doubtful results.
#include <utility>

#include "cpu/fft/tile.h"
#include "cpu/shuffle.h"

#define PYCONV_UNROLLED _Pragma("GCC unroll 16")

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

// A bit for each lane that is set.
template <class W>
PYCONV_INLINE uint32_t lanes_of(Mask<W> mask) {
  return sum_of_lanes(mask & (Mask<W>{} + 1) << lane_numbers<W>());
}

// How many outliers are added one after another, before their sum joins the results.
constexpr int64_t kRun = 64;

// The sums of a patch of results (tiling.h). A column of taps slides down a column of x, so each
// load serves several terms.
template <class W>
class Patch {
 public:
  // Even a zero counts under weights that are not finite.
  Patch(const Tiling& t, bool skips_zeros, bool skips_blanks)
      : grid_(t.patches), skips_zeros_(skips_zeros), skips_blanks_(skips_blanks) {}

  // The terms of one line of the kernel, whose first tap meets x in the first result.
  [[gnu::noinline]] void add_line(const W* x, const W* taps) {
    const int64_t pitch = grid_.pitch, row_taps = grid_.row_taps;
    for (int64_t left = grid_.line_taps; left > 0;
         left -= kPatchRows * row_taps, taps += kPatchRows * row_taps, x += kPatchRows * pitch) {
      const auto [begin, end] = busy_columns(x, left);
      for (int64_t first = begin; first < end; first += kColumnsInARun) {
        Vector<W> sums[kPatchRows];
        PYCONV_UNROLLED for (int r = 0; r < kPatchRows; ++r) sums[r] = rests_[r];
        for (int64_t c = first; c < std::min(first + kColumnsInARun, end); ++c) {
          skips_zeros_ ? add_column<true>(sums, x + c, taps + c, taps + left)
                       : add_column<false>(sums, x + c, taps + c, taps + left);
        }
        PYCONV_UNROLLED for (int r = 0; r < kPatchRows; ++r) rests_[r] = sums[r];
        carry();
      }
    }
  }

  Vector<W> result(int row) const { return totals_[row] + rests_[row]; }

 private:
  static constexpr int kWidth = kLanes<W>, kColumnsInARun = 192 / kPatchRows;

  // Most doubts arise at the edge of a blank area, so this leaves out the taps that meet only
  // zeros.
  PYCONV_INLINE Range<int64_t> busy_columns(const W* x, int64_t left) const {
    const int64_t columns = std::min(grid_.row_taps, left);
    if (!skips_blanks_) return {0, columns};
    int64_t first = INT32_MAX, last = -1;
    for (int64_t i = 0; i < columns + kWidth - 1; i += kWidth) {
      Mask<W> bits{};
      const W* row = x + i;
      PYCONV_UNROLLED for (int r = 1; r < 2 * kPatchRows; ++r) bits |= Mask<W>(next(row));
      if (!any(bits)) continue;
      const uint32_t lanes = lanes_of<W>(bits != 0);
      first = std::min(first, i + std::countr_zero(lanes)), last = i + std::bit_width(lanes) - 1;
    }
    return {std::max<int64_t>(first - (kWidth - 1), 0), std::min(last + 1, columns)};
  }

  template <bool kSkipsZeros>
  PYCONV_INLINE void add_column(Vector<W> (&sums)[kPatchRows], const W* x, const W* taps,
                                const W* end) const {
    Vector<W> window[2 * kPatchRows - 1];
    PYCONV_UNROLLED for (int r = 0; r < kPatchRows - 1; ++r) window[r] = next(x);
    PYCONV_UNROLLED for (int i = 0; i < kPatchRows; ++i, taps += grid_.row_taps) {
      if (i > 0 && taps >= end) [[unlikely]]
        break;
      window[i + kPatchRows - 1] = next(x);
      if (kSkipsZeros && *taps == 0) continue;
      PYCONV_UNROLLED for (int r = 0; r < kPatchRows; ++r) sums[r] += window[i + r] * *taps;
      asm("" : "+r"(taps));
    }
  }

  // Loads from a row, and moves down. Or else the compiler keeps each row's address, and spills.
  PYCONV_INLINE Vector<W> next(const W*& x) const {
    const Vector<W> values = load(std::exchange(x, x + grid_.pitch));
    asm("" : "+r"(x));
    return values;
  }

  // By Kahan's method: what a total cannot hold stays behind.
  PYCONV_INLINE void carry() {
#pragma GCC unroll 1
    for (int r = 0; r < kPatchRows; ++r) {
      const Vector<W> total = totals_[r] + rests_[r];
      rests_[r] = finite_part<W>(rests_[r] - (total - totals_[r])), totals_[r] = total;
    }
  }

  const PatchGrid grid_;
  const bool skips_zeros_, skips_blanks_;
  Vector<W> totals_[kPatchRows] = {}, rests_[kPatchRows] = {};
};

}  // namespace

// Moves the values whose magnitudes are above the threshold from x to the list of outliers, unless
// their terms would cost more than widening. An infinite threshold asks for all that is not finite.
template <class W>
bool Tile<W>::set_aside(W threshold) {
  const int64_t width = p_.axes[p_.rank - 1].kernel, all = p_.channels * t_.pitch;
  const double cost = 20 + t_.taps / width * (1 + 2 * ceil_div(width, kWidth)) * kTermCost;
  const int64_t most = std::min<double>(Memory::kMostOutliers, 1 + 0.6 * widening_cost() / cost);
  const auto is_outlier = [&](auto value) {
    return std::isinf(threshold) ? value - value != 0 : math::absolute(value) > threshold;
  };
  int64_t count = outlier_count_;
  for (int64_t i = 0; i < all;) {
    Mask<W> found{};
    for (const int64_t end = std::min(i + 1024, all); i < end; i += kWidth)
      found -= is_outlier(load(x + i));
    if ((count += sum_of_lanes(found)) > most) return false;
  }
  for (int64_t i = 0; outlier_count_ < count; i += kWidth) {
    if (!any(is_outlier(load(x + i)))) continue;
    for (int64_t place = i; place < i + kWidth; ++place) {
      if (is_outlier(x[place])) outliers[outlier_count_++] = {place, std::exchange(x[place], 0)};
    }
  }
  return true;
}

template <class W>
void Tile<W>::add_outliers(const Kernel<W>& kernel) {
  const int64_t width = p_.axes[p_.rank - 1].kernel;
  const int32_t* const offsets = tables_.offsets;
  const bool skips_zeros = p_.skips_zeros;
  // Terms may fall before the first result, by up to the kernel's reach.
  W* const sums = reinterpret_cast<W*>(wide_y) + t_.pitch;
  for (int64_t first = 0; first < outlier_count_ && !should_stop(); first += kRun) {
    const std::span run(outliers + first, std::min(kRun, outlier_count_ - first));
    int64_t begin = t_.length, end = 0;
    for (const auto& [place, value] : run) {
      begin = std::min(begin, place % t_.pitch - t_.reach);
      end = std::max(end, place % t_.pitch + 1);
    }
    std::fill(sums + begin, sums + end + kWidth - 1, 0);
    for (const auto [place, value] : run) {
      const W* const taps = kernel.taps + place / t_.pitch * t_.taps;
      W* const corner = sums + place % t_.pitch - (width - 1);
      for (int64_t row = 0; row < t_.taps; row += width) {
        W* const target = corner - offsets[row];
        for (int64_t i = 0; i < width; i += kWidth) {
          const Vector<W> forwards = load(taps + row + width - i - kWidth);
          const Vector<W> weights =
              shuffle(forwards, forwards, [](int lane) { return kWidth - 1 - lane; });
          Vector<W> terms = lane_numbers<W>() < Word<W>(width - i) ? weights * value : 0;
          if (skips_zeros) terms = weights != 0 ? terms : 0;
          store(target + i, load(target + i) + terms);
        }
      }
    }
    begin = std::max<int64_t>(begin, 0);
    std::transform(y + begin, y + end, sums + begin, y + begin, std::plus());
  }
}

// Makes the doubtful vectors of y, or all.
template <class W>
void Tile<W>::sum_directly(const Kernel<W>& kernel, bool all) {
  const int64_t pitch = t_.patches.pitch, strips = pitch / kWidth;
  const bool is_finite = std::isfinite(kernel.sum);
  const bool skips_zeros = p_.skips_zeros && kernel.has_zero && !(is_finite && is_finite_);
  if (all)
    for_each_vector(0, vectors_, [&](int64_t at, int64_t) { return doubts[at / kWidth] = true; });
  const auto make = [&](int64_t corner) {
    uint32_t rows = 0;
    for (int64_t r = 0, at = corner; r < kPatchRows && at <= t_.last_result; ++r, at += pitch)
      rows |= doubts[at / kWidth] << r;
    if (!rows || should_stop()) return;
    Patch<W> patch(t_, skips_zeros, is_finite);
    for (int64_t c = 0; c < p_.channels; ++c) {
      for (int64_t tap = 0; tap < t_.taps; tap += t_.patches.line_taps)
        patch.add_line(x + corner + c * t_.pitch + tables_.offsets[tap],
                       kernel.taps + c * t_.taps + tap);
    }
    for (int r = 0; r < kPatchRows; ++r) {
      if (rows >> r & 1) store(y + corner + r * pitch, patch.result(r));
    }
  };
  const int64_t count = (t_.last_result / (kPatchRows * pitch) + 1) * strips;
  team_.share(count, std::min(p_.channels * t_.taps * kTermCost, 1e5), [&](int64_t i, int64_t end) {
    for (int64_t top = i / strips, strip = i % strips; i < end; ++i) {
      make(top * kPatchRows * pitch + strip * kWidth);
      if (++strip == strips) strip = 0, ++top;
    }
  });
}

#define PYCONV_INSTANTIATE(W)                            \
  template bool Tile<W>::set_aside(W);                   \
  template void Tile<W>::add_outliers(const Kernel<W>&); \
  template void Tile<W>::sum_directly(const Kernel<W>&, bool);
PYCONV_INSTANTIATE(float)
PYCONV_INSTANTIATE(double)

}  // namespace pyconv::cpu::PYCONV_ISA::fft
