// What all tiles share, in the scratch: the transforms' tables, and each filter's spectra with what
// the guard needs to know of its weights.
#pragma once

#include <cmath>
#include <mutex>
#include <span>

#include "cpu/fft/tiling.h"
#include "cpu/fft/transform.h"

namespace pyconv::cpu::PYCONV_ISA::fft {

// The bytes that a T takes from an arena, with room for itself.
template <class T>
size_t measure(const auto&... arguments) {
  Arena arena;
  arena.take<T>(1);
  const T unused(arguments..., arena);
  return arena.size();
}

// Builds one in that many bytes.
template <class T>
T& build(std::byte* memory, const auto&... arguments) {
  Arena arena(memory);
  T* const place = arena.take<T>(1);
  return *new (place) T(arguments..., arena);
}

// The nearest multiple of a power of two, of a scalar or a vector that is below 2^22 (for double,
// 2^51) times as large.
template <class W, class V>
PYCONV_INLINE V nearest_multiple(V value, W unit) {
  const W rounder = unit * (W(1.5) / std::numeric_limits<W>::epsilon());
  return (value + rounder) - rounder;
}

// The spectra of each channel, a pitch apart, and two measures that the error follows. Of a tile
// they are the largest magnitude, and the largest part of any spectrum. Of a kernel they are sums
// over the channels: of the 2-norms, and of the largest parts.
template <class T>
struct Spectra {
  T* data;
  double size, peak;
};

template <class W>
struct Tables {
  Tables(const Tiling& t, Arena& arena)
      : narrow(t.length, arena), wide(t.length, arena), offsets(arena.take<int32_t>(t.taps)) {}
  void prepare(const Problem&, const Tiling&, Team);
  const Transform<double>& widened(Team);

  Transform<W> narrow;
  Transform<double> wide;
  int32_t* offsets;  // of each tap in a tile
  std::once_flag widening;
};

template <class W>
struct Kernel {
  static constexpr int kTopStep = 8, kMostRuns = 1024;
  // Widening splits a double into a high part and the rest. The two high parts have so few bits
  // between them that their correlation can be rounded to its exact value.
  static constexpr int kHighBits = 45;
  // The kernel's share of them, which makes the errors of the two low parts about equal.
  static int high_bits(const Problem& p, const Tiling& t) {
    return kHighBits / 2 + std::ilogb(1.0 * p.channels * t.taps) / 2;
  }

  struct Tap {
    int64_t offset;
    W weight;  // or a little less
  };
  // Neighbouring taps that are not zero.
  struct Run {
    int32_t offset, length;
  };

  Kernel(const Problem&, const Tiling&, Arena&);
  // Once `taps` has been loaded.
  void prepare(const Problem&, const Tiling&, const Tables<W>&, Team);
  void widen(const Problem&, const Tiling&, Tables<W>&, Team);
  void transform_signs(const Problem&, const Tiling&, const Tables<W>&, Team);

  W* taps;
  double sum = 0, largest = 0, top_sum = 0;  // of magnitudes
  W unit = 0;  // 1, or a smaller power of two, if that divides them all
  bool has_positive = false, has_negative = false, has_zero = false;
  std::span<Tap> top;       // some large taps, from the largest down, in whole steps
  std::span<Run> runs;      // from the shortest up; only of a lone kernel with zeros, and few runs
  bool knows_terms = true;  // whether the terms are all taps, or those of the runs
  bool knows_signs = true;  // whether all its terms have one sign, which is not zero

  // All are divided by half the length. Of floats, `high` is the whole in double.
  Spectra<W> narrow;
  Spectra<double> high, low;
  double high_unit = 0;
  // Only of a lone kernel: each tap's sign, and 1 if it is a term.
  Spectra<W> signs, terms;
  std::once_flag widening, signing;
};

}  // namespace pyconv::cpu::PYCONV_ISA::fft
