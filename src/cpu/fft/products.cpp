// A tile's results by the transforms, at either precision, and the estimate of their error.
#include "core/conv/guard.h"
#include "cpu/fft/tile.h"

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

// Whether spectra and their products neither overflow nor underflow.
template <class T>
bool is_in_range(double x, double w) {
  constexpr double kLimit = sizeof(T) == 4 ? 0x1p40 : 0x1p400;
  return std::max(x, w) < kLimit && std::min(x, w) > 1 / kLimit;
}

template <class T>
void transform_channels(const Problem& p, const Tiling& t, const Transform<T>& transform, Team team,
                        Spectra<T>& spectra, double size) {
  spectra.size = size;
  for (int64_t c = 0; c < p.channels; ++c) {
    spectra.peak =
        std::max<double>(spectra.peak, transform.forward(team, spectra.data + c * t.pitch));
  }
}

template <class T>
struct Factors {
  const Spectra<T>&x, &w;
};

// y = the sum of the correlations, over the channels too. It may overwrite the first spectrum of
// the first x. Returns the error.
template <class T>
double correlate(const Problem& p, const Tiling& t, const Transform<T>& transform, Team team, T* y,
                 std::initializer_list<Factors<T>> products) {
  constexpr int64_t kAtOnce = 4;  // channels
  const int64_t half = t.length / 2, pitch = t.pitch;
  transform.inverse(team, y, [&](int64_t begin, int64_t end) {
    bool adds = false;
    for (const Factors<T>& factors : products) {
      for (int64_t c = 0; c < p.channels; c += kAtOnce, adds = true) {
        const T *const x = factors.x.data + c * pitch, *const w = factors.w.data + c * pitch;
        const int64_t last = std::min(kAtOnce, p.channels - c) * pitch;
        for (int64_t i = begin; i < end; i += kLanes<T>) {
          Vector<T> re{}, im{};
          for (int64_t j = i; j < last; j += pitch) {
            const auto a = load(x + j), b = load(x + half + j);
            const auto u = load(w + j), v = load(w + half + j);
            re += a * u + b * v, im += b * u - a * v;
          }
          if (adds) re += load(y + i), im += load(y + half + i);
          store(y + i, re), store(y + half + i, im);
        }
      }
    }
  });
  const double largest = team.peak<T>(t.length, [=](int64_t i) { return load(y + i); });
  double noise = 0, leakage = 0;
  for (const auto& [x, w] : products) noise += x.size * w.size, leakage += x.peak * w.peak;
  const double additions = (p.channels - 1) / (2.0 * kAtOnce);
  const double error =
      guard::fft_roundings(std::log2(t.length), noise, leakage, largest) + additions * largest;
  return error * std::numeric_limits<T>::epsilon() / 2;
}

}  // namespace

template <class W>
double Tile<W>::narrow_product(const Kernel<W>& kernel) {
  if (largest_ == 0 || kernel.largest == 0) return team_.zero(y, t_.length), 0;
  // Huge values, such as a fill, are scaled down for the transforms.
  const W scale =
      largest_ < 1 || is_in_range<W>(largest_, 1) ? 1 : std::ldexp(W(1), std::ilogb(largest_) - 1);
  if (!is_in_range<W>(largest_ / scale, kernel.largest)) return INFINITY;
  const auto multiply = [&](W* values, int64_t count, W by) {
    if (by != 1) team_.map(values, values, count, [=](W value) { return value * by; });
  };
  if (!has_narrow_) {
    multiply(narrow.data, p_.channels * t_.pitch, 1 / scale);
    transform_channels(p_, t_, tables_.narrow, team_, narrow, largest_ / scale);
  }
  has_narrow_ = true;
  const double error = correlate<W>(p_, t_, tables_.narrow, team_, y, {{narrow, kernel.narrow}});
  multiply(y, t_.length, scale);
  return error * scale;
}

template <class W>
double Tile<W>::least_error(const Kernel<W>& kernel) const {
  return largest_ * std::numeric_limits<W>::epsilon() / 2 *
         guard::fft_roundings(std::log2(t_.length), kernel.narrow.size, 0, kernel.largest);
}

// Floats become doubles. Doubles are split, and x w = x_high w_high + (x_high w_low + x_low w). The
// first term is rounded to its exact value, and the rest is small, and so is its error.
template <class W>
double Tile<W>::wide_product(Kernel<W>& kernel) {
  if (!is_in_range<double>(largest_, kernel.largest)) return INFINITY;
  kernel.widen(p_, t_, tables_, team_);
  const Transform<double>& transform = tables_.widened(team_);
  const auto make = [&](Spectra<double>& spectra, double size, auto part) {
    if (has_wide_) return;
    // This is finite_part with no branch, which would keep the compiler from using vectors.
    team_.map(x, spectra.data, p_.channels * t_.pitch, [=](W v) {
      const Word<W> mask = -Word<W>(std::abs(v) <= std::numeric_limits<W>::max());
      return part(std::bit_cast<W>(std::bit_cast<Word<W>>(v) & mask));
    });
    transform_channels(p_, t_, transform, team_, spectra, size);
  };
  if constexpr (sizeof(W) == 4) {
    make(high, largest_, [](double value) { return value; });
    has_wide_ = true;
    const double error = correlate<double>(p_, t_, transform, team_, wide_y, {{high, kernel.high}});
    team_.map(wide_y, y, t_.length, [](double value) { return W(value); });
    return error;
  } else {
    const int bits = Kernel<W>::kHighBits - Kernel<W>::high_bits(p_, t_);
    const double step = std::ldexp(2, std::ilogb(largest_) - bits), unit = step * kernel.high_unit;
    make(high, largest_, [=](double value) { return nearest_multiple(value, step); });
    make(low, step / 2, [=](double value) { return value - nearest_multiple(value, step); });
    has_wide_ = true;
    const double error =
        correlate<double>(p_, t_, transform, team_, y, {{high, kernel.low}, {low, kernel.narrow}});
    const double rough = correlate<double>(p_, t_, transform, team_, wide_y, {{high, kernel.high}});
    team_.share(t_.length, 0.5, [&, sums = y, terms = wide_y](int64_t begin, int64_t end) {
      const double own_unit = unit;
      for (int64_t i = begin; i < end; ++i) sums[i] += nearest_multiple(terms[i], own_unit);
    });
    return rough < unit / 2 ? error : error + 2 * rough;
  }
}

template <class W>
const W* Tile<W>::count_terms(Kernel<W>& kernel) {
  kernel.transform_signs(p_, t_, tables_, team_);
  W* const counts = reinterpret_cast<W*>(wide_y);
  const auto count = [&](W* into, const Spectra<W>& weights, auto part) {
    Spectra<W> marks{into};
    team_.map(x, into, t_.pitch, part);
    transform_channels(p_, t_, tables_.narrow, team_, marks, 1);
    return correlate<W>(p_, t_, tables_.narrow, team_, into, {{marks, weights}});
  };
  const double error = count(counts, kernel.terms, [](W v) { return v - v != 0 ? W(1) : W(0); }) +
                       count(counts + t_.pitch, kernel.signs,
                             [](W v) { return W((v == INFINITY) - (v == -INFINITY)); });
  return error < guard::kFftShare / 2 ? counts : nullptr;
}

#define PYCONV_INSTANTIATE(W)                                   \
  template const W* Tile<W>::count_terms(Kernel<W>&);           \
  template double Tile<W>::narrow_product(const Kernel<W>&);    \
  template double Tile<W>::least_error(const Kernel<W>&) const; \
  template double Tile<W>::wide_product(Kernel<W>&);
PYCONV_INSTANTIATE(float)
PYCONV_INSTANTIATE(double)

}  // namespace pyconv::cpu::PYCONV_ISA::fft
