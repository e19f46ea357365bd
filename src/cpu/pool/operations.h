// What a pass of pooling does between a point and its window, for a few vectors at once.
//
// The taps come as a span of any length, or as an array that unrolls. On an array, an operation
// that `kMayFail` ignores NaN, but returns the sum of what it read, so that its caller can tell.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// Indices are computed in lanes as wide as the values'.
template <class W>
using Index = std::conditional_t<sizeof(W) == 8, uint64_t, uint32_t>;

// A tap, relative to its window's first.
struct Tap {
  int64_t offset, index;
};
using AnyTaps = std::span<const Tap>;

// Where one vector's point and window are, or a step from one to another.
struct Place {
  int64_t point, point_index, window;  // offsets in memory
  int64_t label;  // the index of the point or of its first tap; or the offset of its divisor

  PYCONV_INLINE Place plus(int64_t count, const Place& step) const {
    return {point + count * step.point, point_index + count * step.point_index,
            window + count * step.window, label + count * step.label};
  }
};

template <class W>
struct Operands {
  W *points, *windows;
  Index<W>* point_indices;
  const Index<W>* window_indices;  // laid out as `windows`
  const W* divisors;
  bool streaming;  // for sums that are not divided
};

template <bool kDivide>
struct Sum {
  static constexpr bool kMayFail = false;
  static constexpr size_t kBlock = 256;  // longer sums are made of sums this long

  template <class W, int kCount>
  PYCONV_INLINE static Vector<W> apply(const Operands<W>& data, const auto& taps,
                                       const Place (&at)[kCount]) {
    Vector<W> sums[kCount] = {};
    for (size_t first = 0; first < taps.size(); first += kBlock) {
      Vector<W> block[kCount];
      for (int i = 0; i < kCount; ++i)
        block[i] = load(data.windows + at[i].window + taps[first].offset);
      for (size_t t = first + 1; t < std::min(first + kBlock, taps.size()); ++t) {
        for (int i = 0; i < kCount; ++i)
          block[i] += load(data.windows + at[i].window + taps[t].offset);
      }
      for (int i = 0; i < kCount; ++i) sums[i] = first ? sums[i] + block[i] : block[i];
    }
    for (int i = 0; i < kCount; ++i) {
      store(data.points + at[i].point, kDivide ? sums[i] / data.divisors[at[i].label] : sums[i],
            !kDivide && data.streaming);
    }
    return Vector<W>{};
  }
};

// A pass that touches the input counts its pixels' indices. Others find them beside the values.
enum class Indices { kNone, kCounted, kStored };

template <Indices kIndices>
struct Max {
  static constexpr bool kMayFail = true;

  template <class W, class Taps, int kCount>
  PYCONV_INLINE static Vector<W> apply(const Operands<W>& data, const Taps& taps,
                                       const Place (&at)[kCount]) {
    constexpr bool kMindsNaN = std::is_same_v<Taps, AnyTaps>;
    Vector<W> best[kCount];
    Vector<Index<W>> where[kCount] = {};
    for (int i = 0; i < kCount; ++i) {
      best[i] = load(data.windows + at[i].window);
      if (kIndices == Indices::kStored) where[i] = load(data.window_indices + at[i].window);
    }
    Vector<W> sum = best[0];
    for (size_t t = 1; t < taps.size(); ++t) {
      for (int i = 0; i < kCount; ++i) {
        const int64_t offset = at[i].window + taps[t].offset;
        const Vector<W> value = load(data.windows + offset),
                        larger = value > best[i] ? value : best[i];
        const auto here = kIndices == Indices::kStored ? load(data.window_indices + offset)
                                                       : splat(Index<W>(taps[t].index));
        if constexpr (kMindsNaN) {
          // A lane with all its bits set is a NaN, and stays one.
          const auto is_nan = value != value;
          where[i] = (value > best[i]) | is_nan ? here : where[i];
          best[i] = Vector<W>(decltype(is_nan)(larger) | is_nan);
        } else {
          where[i] = value <= best[i] ? where[i] : here;
          best[i] = larger;
          sum += value;
        }
      }
    }
    for (int i = 0; i < kCount; ++i) {
      store(data.points + at[i].point, best[i]);
      if (kIndices == Indices::kCounted) where[i] += Index<W>(at[i].label);
      if (kIndices != Indices::kNone) store(data.point_indices + at[i].point_index, where[i]);
    }
    return kMindsNaN ? Vector<W>{} : sum;
  }
};

// Sums the taps whose stored index is the point's own.
template <Indices kIndices>
struct SumOfMatches {
  static constexpr bool kMayFail = false;

  template <class W, int kCount>
  PYCONV_INLINE static Vector<W> apply(const Operands<W>& data, const auto& taps,
                                       const Place (&at)[kCount]) {
    Vector<W> sums[kCount] = {};
    for (size_t t = 0; t < taps.size(); ++t) {
      for (int i = 0; i < kCount; ++i) {
        const int64_t offset = at[i].window + taps[t].offset;
        const auto own = kIndices == Indices::kStored ? load(data.point_indices + at[i].point_index)
                                                      : splat(Index<W>(at[i].label));
        const auto matches = load(data.window_indices + offset) == own;
        const Vector<W> term = matches ? load(data.windows + offset) : Vector<W>{};
        sums[i] = t ? sums[i] + term : term;
      }
    }
    for (int i = 0; i < kCount; ++i) store(data.points + at[i].point, sums[i], data.streaming);
    return Vector<W>{};
  }
};

}  // namespace pyconv::cpu::PYCONV_ISA
