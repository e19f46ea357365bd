// Winograd's minimal filtering along one axis. With a few more points than outputs,
//
//   outputs        = A' ((G taps) * (B' inputs))
//   taps' gradient = G' ((A dy) * (B' inputs))
//
// where * is point by point, and ' is the transpose. Two axes are one transform after the other.
#pragma once

#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

inline constexpr int kMaxTaps = 5, kMaxPoints = 6, kMaxOutputs = 4;

// More points would lose too many digits. One tap needs no transform.
constexpr int outputs_for(int taps) {
  return taps == 1 ? 1 : taps == 2 ? 4 : kMaxPoints + 1 - taps;
}
constexpr int points_for(int taps) { return outputs_for(taps) + taps - 1; }

enum class Matrix {
  kInputsToPoints,   // B'
  kTapsToPoints,     // G
  kPointsToOutputs,  // A'
  kOutputsToPoints,  // A
  kPointsToTaps,     // G'
};

// How much the transforms along one axis magnify the squares of the products' rounding errors.
struct Gains {
  double of_input[kMaxOutputs][kMaxPoints];  // for an output, of each input, if the taps are +-1
  double tap_share[kMaxPoints][kMaxTaps];    // each tap's share in the square of a point of G taps
  double of_gradient;                        // for the worst tap, of the product of both 2-norms
};
const Gains& gains(int taps);

// A small matrix whose entries are runs of numbers.
template <class W>
struct Runs {
  W* data;
  int64_t row_stride, column_stride;
};

// So many transforms, whose operands lie a step apart.
struct Batch {
  int64_t count = 1, from_step = 0, to_step = 0;
};

// to = (the matrix for `height_taps`) from (the matrix for `width_taps`)', on runs of `length`
// numbers, which is whole vectors.
template <class W>
void transform(Matrix, int height_taps, int width_taps, const Runs<W>& from, const Runs<W>& to,
               int64_t length, const Batch& = {});

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
