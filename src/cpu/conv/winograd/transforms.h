// Winograd's minimal filtering along one axis. With a few more points than outputs,
//
//   outputs = A' ((G taps) * (B' inputs))      and so      taps' gradient = G' ((A dy) * (B'
//   inputs))
//
// where * is point by point, and ' is the transpose. Two axes are one transform after the other.
#pragma once

#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

inline constexpr int kMaxTaps = 5, kMaxPoints = 6;

// More points would lose too many digits. One tap needs no transform.
constexpr int outputs_for(int taps) {
  return taps == 1 ? 1 : taps == 2 ? 4 : kMaxPoints + 1 - taps;
}
constexpr int points_for(int taps) { return outputs_for(taps) + taps - 1; }

// The point that A' adds to every output unchanged, which is where a bias goes.
inline constexpr int kUnitPoint = 0;

enum class Matrix {
  kInputsToPoints,   // B'
  kTapsToPoints,     // G
  kPointsToOutputs,  // A'
  kOutputsToPoints,  // A
  kPointsToTaps,     // G'
};

// A small matrix whose entries are runs of numbers.
template <class W>
struct Patch {
  W* data;
  int64_t row_stride, column_stride;
};

// to = (the matrix for `height_taps`) from (the matrix for `width_taps`)', on runs of `length`
// numbers, which is whole vectors.
template <class W>
void transform(Matrix, int height_taps, int width_taps, Patch<W> from, Patch<W> to, int64_t length);

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
