// The terms that a tile adds up directly: those of its outliers, and of its doubtful results.
#include <utility>

#include "cpu/fft/tile.h"
#include "cpu/shuffle.h"

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

// How many terms are added one after another, before their sum joins a larger one.
constexpr int64_t kRun = 64, kRowsInARun = 16;

// A vector of results, summed pairwise.
template <class W>
struct Window {
  // Over some rows of the kernel, which count on through its channels.
  Vector<W> sum_rows(int64_t begin, int64_t end) const {
    if (end - begin > kRowsInARun) {
      const int64_t middle = (begin + end) / 2;
      return sum_rows(begin, middle) + sum_rows(middle, end);
    }
    Vector<W> sum{};
    for (int64_t first = begin * width; first < end * width; first += width) {
      const int64_t channel = first < t.taps ? 0 : first / t.taps;
      const int64_t place = origin + channel * t.pitch + offsets[first - channel * t.taps];
      sum += sum_row(place, taps + first, width);
    }
    return sum;
  }

  // Most doubts arise at the edge of a blank area, so this leaves out the taps that meet only
  // zeros.
  PYCONV_INLINE Vector<W> sum_row(uint64_t place, const W* weights, int64_t count) const {
    constexpr int64_t kWidth = kLanes<W>;
    const int64_t first = place / kWidth, last = (place + count + kWidth - 2) / kWidth;
    const int64_t begin =
        std::max<int64_t>((first + blanks[first].onwards - 1) * kWidth + 1 - place, 0);
    const int64_t end =
        std::min<int64_t>((last - blanks[last].backwards + 1) * kWidth - place, count);
    if (begin >= end) return Vector<W>{};
    if (end - begin > 4 * kRun || skips_zeros)
      return sum_taps(place + begin, weights + begin, end - begin);
    return sum_run<false>(x + place + begin, weights + begin, end - begin);
  }

  Vector<W> sum_taps(int64_t place, const W* weights, int64_t count) const {
    if (count > 4 * kRun) {
      const int64_t half = round_up(count / 2, kRun);
      return sum_row(place, weights, half) + sum_row(place + half, weights + half, count - half);
    }
    return sum_run<true>(x + place, weights, count);
  }

  template <bool kSkipsZeros>
  PYCONV_INLINE static Vector<W> sum_run(const W* inputs, const W* weights, int64_t count) {
    Vector<W> sums[4] = {};
    const auto add = [&](int64_t i, Vector<W>& sum) {
      if (!kSkipsZeros || weights[i] != 0) sum += weights[i] * load(inputs + i);
    };
    int64_t i = 0;
    for (; i + 4 <= count; i += 4)
      add(i, sums[0]), add(i + 1, sums[1]), add(i + 2, sums[2]), add(i + 3, sums[3]);
    for (; i < count; ++i) add(i, sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  const Tiling& t;
  const W *x, *taps;
  const int32_t* offsets;
  const Blanks* blanks;
  int64_t origin, width;
  bool skips_zeros;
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

template <class W>
void Tile<W>::find_blanks() {
  const int64_t count = (p_.channels * t_.pitch + t_.overrun) / kWidth;
  for (int64_t i = 0, run = 0; i < count; ++i) {
    run = any(load(x + i * kWidth) != 0) ? 0 : run + 1;
    blanks[i].backwards = std::min<int64_t>(run, UINT16_MAX);
  }
  blanks[count] = {};
  for (int64_t i = count - 1, run = 0; i >= 0; --i) {
    run = blanks[i].backwards ? run + 1 : 0;
    blanks[i].onwards = std::min<int64_t>(run, UINT16_MAX);
  }
}

// Makes the doubtful vectors of y, or all.
template <class W>
void Tile<W>::sum_directly(const Kernel<W>& kernel, bool all) {
  const int64_t width = p_.axes[p_.rank - 1].kernel, terms = p_.channels * t_.taps;
  const bool is_finite = std::isfinite(kernel.sum);
  const bool skips_zeros = p_.skips_zeros && kernel.has_zero && !(is_finite && is_finite_);
  if (is_finite) {
    find_blanks();
  } else {  // even a zero counts under such weights
    std::fill_n(blanks, (p_.channels * t_.pitch + t_.overrun) / kWidth + 1, Blanks{});
  }
  team_.share(vectors_, std::min(terms * kTermCost, 1e5), [&](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [&](int64_t at, int64_t) {
      if (!all && !doubts[at / kWidth]) return true;
      const Window<W> window{t_, x, kernel.taps, tables_.offsets, blanks, at, width, skips_zeros};
      store(y + at, window.sum_rows(0, terms / width));
      return !should_stop();
    });
  });
}

#define PYCONV_INSTANTIATE(W)                            \
  template bool Tile<W>::set_aside(W);                   \
  template void Tile<W>::add_outliers(const Kernel<W>&); \
  template void Tile<W>::sum_directly(const Kernel<W>&, bool);
PYCONV_INSTANTIATE(float)
PYCONV_INSTANTIATE(double)

}  // namespace pyconv::cpu::PYCONV_ISA::fft
