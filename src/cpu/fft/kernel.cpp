#include "cpu/fft/kernel.h"

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

// The sum of term(value), to be used only in estimates.
template <class W, class Term>
double sum_of(std::span<const W> values, Term term) {
  double sums[8] = {};
  size_t i = 0;
  for (; i + 8 <= values.size(); i += 8) {
    for (int j = 0; j < 8; ++j) sums[j] += term(values[i + j]);
  }
  for (; i < values.size(); ++i) sums[0] += term(values[i]);
  return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7];
}

// The spectra of part(tap).
template <class W, class T, class Part>
void transform_taps(const Problem& p, const Tiling& t, const int32_t* offsets, const W* taps,
                    const Transform<T>& transform, Team team, Spectra<T>& spectra, Part part) {
  const int64_t width = p.axes[p.rank - 1].kernel;
  const T scale = T(2) / t.length;
  for (int64_t c = 0; c < p.channels; ++c, taps += t.taps) {
    T* const data = spectra.data + c * t.pitch;
    team.zero(data, t.length);
    for (int64_t row = 0; row < t.taps; row += width) {
      std::transform(taps + row, taps + row + width, data + offsets[row],
                     [=](W tap) { return part(tap) * scale; });
    }
    const auto square = [=](W tap) { return double(part(tap)) * part(tap); };
    spectra.size += std::sqrt(sum_of<W>({taps, taps + t.taps}, square));
    spectra.peak += transform.forward(team, data);
  }
}

// A signed result needs about a tenth of these to vouch for it.
size_t top_count(const Problem& p, const Tiling& t) {
  return round_up(int64_t((p.channels + 1) * std::sqrt(t.taps)), Kernel<float>::kTopStep);
}

// Of whole or dyadic weights, such as 0.25.
template <class W>
W common_unit(std::span<const W> taps) {
  constexpr W kFinest = 0x1p-16;
  W unit = 1;
  for (const W tap : taps) {
    while (unit >= kFinest && std::trunc(tap / unit) != tap / unit) unit /= 2;
    if (unit < kFinest) return 0;
  }
  return unit;
}

}  // namespace

template <class W>
void Tables<W>::prepare(const Problem& p, const Tiling& t, Team team) {
  narrow.prepare(team);
  offsets[0] = 0;
  for (int64_t axis = p.rank - 1, done = 1; axis >= 0; done *= p.axes[axis--].kernel) {
    for (int64_t tap = 1; tap < p.axes[axis].kernel; ++tap) {
      const int32_t shift = tap * t.stride[axis];
      for (int64_t i = 0; i < done; ++i) offsets[tap * done + i] = offsets[i] + shift;
    }
  }
}

template <class W>
const Transform<double>& Tables<W>::widened(Team team) {
  if constexpr (sizeof(W) == 8) {
    return narrow;
  } else {
    std::call_once(widening, [&] { wide.prepare(team); });
    return wide;
  }
}

template <class W>
Kernel<W>::Kernel(const Problem& p, const Tiling& t, Arena& arena) {
  const size_t count = p.channels * t.taps, all = p.channels * t.pitch;
  const bool is_lone = p.channels * p.filters == 1;
  const size_t most_runs =
      is_lone ? std::min<size_t>(kMostRuns, 2 * count / p.axes[p.rank - 1].kernel + 32) : 0;
  taps = arena.take<W>(count);
  top = {arena.take<Tap>(top_count(p, t)), top_count(p, t)};
  runs = {arena.take<Run>(most_runs), most_runs};
  narrow = {arena.take<W>(all)};
  high = {arena.take<double>(all)};
  low = {arena.take<double>(sizeof(W) == 8 ? all : 0)};
  signs = {arena.take<W>(is_lone * all)};
  terms = {arena.take<W>(is_lone * all)};
}

template <class W>
void Kernel<W>::prepare(const Problem& p, const Tiling& t, const Tables<W>& tables, Team team) {
  const std::span<const W> all(taps, p.channels * t.taps);
  sum = sum_of(all, [](W tap) { return std::abs(tap); });
  int signs = 0;
  for (const W tap : all) signs |= (tap > 0) | (tap < 0) << 1 | (tap == 0) << 2;
  has_positive = signs & 1, has_negative = signs & 2, has_zero = signs & 4;
  if (!std::isfinite(sum)) return;
  unit = common_unit(all);

  // The largest of every n-th tap, for each remainder, is a cheap stand-in for the n largest. A
  // little noise spreads the choice among equals over the kernel.
  const size_t n = top.size() - 1;
  const auto magnitude = [](const Tap& tap) { return std::abs(tap.weight); };
  std::ranges::fill(top, Tap{});
  for (size_t first = 0; first < all.size(); first += n) {
    for (size_t i = first; i < std::min(first + n, all.size()); ++i) {
      const Tap tap{int64_t(i), all[i] * (1 - W(uint32_t(i * i * 0x9e3779b9)) * W(0x1p-37))};
      if (magnitude(tap) > magnitude(top[i - first])) top[i - first] = tap;
    }
  }
  std::ranges::sort(top, std::greater(), magnitude);
  largest = magnitude(top[0]);
  // Those that are zero repeat the first, so that they meet no NaN of their own.
  const int64_t first_index = top[0].offset;
  for (Tap& tap : top) {
    const int64_t index = tap.weight != 0 ? tap.offset : first_index;
    tap.offset = index / t.taps * t.pitch + tables.offsets[index % t.taps];
    top_sum += magnitude(tap);
  }

  size_t found = 0;
  const int64_t width = p.axes[p.rank - 1].kernel;
  for (int64_t i = 0; has_zero && i < t.taps && found <= runs.size(); ++i) {
    if (taps[i] == 0) continue;
    if (i % width != 0 && taps[i - 1] != 0) {
      ++runs[found - 1].length;
    } else if (++found <= runs.size()) {
      runs[found - 1] = {tables.offsets[i], 1};
    }
  }
  runs = runs.first(found <= runs.size() ? found : 0);
  std::ranges::sort(runs, {}, &Run::length);
  knows_terms = !has_zero || !p.skips_zeros || !runs.empty();
  knows_signs = !(has_positive && has_negative) && (p.skips_zeros || !has_zero);

  if (t.has_faint_edges && sizeof(W) == 4) return;  // the tile will be widened at once
  transform_taps(p, t, tables.offsets, taps, tables.narrow, team, narrow, [](W w) { return w; });
}

template <class W>
void Kernel<W>::widen(const Problem& p, const Tiling& t, Tables<W>& tables, Team team) {
  const Transform<double>& transform = tables.widened(team);
  const auto make = [&](Spectra<double>& spectra, auto part) {
    transform_taps(p, t, tables.offsets, taps, transform, team, spectra, part);
  };
  std::call_once(widening, [&] {
    if constexpr (sizeof(W) == 4) {
      make(high, [](double tap) { return tap; });
    } else {
      const double step = high_unit = std::ldexp(2, std::ilogb(sum) - high_bits(p, t));
      make(high, [=](double tap) { return nearest_multiple(tap, step); });
      make(low, [=](double tap) { return tap - nearest_multiple(tap, step); });
    }
  });
}

template <class W>
void Kernel<W>::transform_signs(const Problem& p, const Tiling& t, const Tables<W>& tables,
                                Team team) {
  const auto make = [&](Spectra<W>& spectra, auto part) {
    transform_taps(p, t, tables.offsets, taps, tables.narrow, team, spectra, part);
  };
  std::call_once(signing, [&] {
    make(signs, [](W tap) { return W((tap > 0) - (tap < 0)); });
    make(terms, [skips = p.skips_zeros](W tap) { return W(tap != 0 || !skips); });
  });
}

template struct Tables<float>;
template struct Tables<double>;
template struct Kernel<float>;
template struct Kernel<double>;

}  // namespace pyconv::cpu::PYCONV_ISA::fft
